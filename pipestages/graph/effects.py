"""Side effects: the variables that an op reads and writes, and its draws and checks, also inside its functions."""

from dataclasses import dataclass
from typing import Dict, FrozenSet, Iterable, Iterator, List, Optional, Tuple

from pipestages import tfcompat
from pipestages.tfcompat import NodeDef, tf

VARIABLE_OPS = frozenset({"VarHandleOp", "VariableV2", "Variable"})
LOOPS = frozenset({"While", "StatelessWhile"})
STATELESS_FORMS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
    "Multinomial": "StatelessMultinomial",
}
_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
# TensorFlow calls these stateful, but within a step they always give the same answer and change nothing.
_INERT = VARIABLE_OPS | {
    "VariableShape",
    "VarIsInitializedOp",
    "IsVariableInitialized",
    "DisableCopyOnRead",
    "DeepCopy",
}
_LOOKUPS = frozenset({"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2"})
_SET_UP = (
    "MakeIterator",
    "IteratorV2",
    "IteratorToStringHandle",
    "OneShotIterator",
    "HashTableV2",
    "Dataset",
    "DatasetV2",
)


@dataclass(frozen=True)
class Effects:
    """
    Attributes:
        reads, writes: the positions of the inputs that are variables which the op reads or writes.
        acts: it does something else that can be seen, such as printing or failing a check.
        draws: it holds random ops that the engine can seed.
        unseedable: the type of a random op in it that the engine cannot seed.
        varies: two runs on the same inputs may differ, and no seed prevents that.
    """

    reads: FrozenSet[int] = frozenset()
    writes: FrozenSet[int] = frozenset()
    acts: bool = False
    draws: bool = False
    unseedable: str = ""
    varies: bool = False

    @property
    def must_run(self) -> bool:
        return self.acts or bool(self.writes)

    @property
    def only_reads(self) -> bool:
        """Whether the op is a function of its inputs and of variables, and nothing more."""
        return self == Effects(reads=self.reads)

    def merged(self, other: "Effects", positions: Dict[int, int]) -> "Effects":
        """These effects and `other`'s, whose inputs stand at `positions` here."""
        return Effects(
            self.reads | {positions[index] for index in other.reads if index in positions},
            self.writes | {positions[index] for index in other.writes if index in positions},
            self.acts or other.acts,
            self.draws or other.draws,
            self.unseedable or other.unseedable,
            self.varies or other.varies,
        )


PURE = Effects()


def called_functions(node: NodeDef) -> Iterator[tf.NameAttrList]:
    for name in sorted(node.attr):
        value = node.attr[name]
        if value.HasField("func"):
            yield value.func
        yield from value.list.func


def variable_of(tensor: tf.Tensor) -> Optional[tf.Tensor]:
    """The variable's own handle, if `tensor` is a handle to one. Loops and identities hand handles on."""
    if tensor.dtype != tf.resource and not tfcompat.is_ref(tensor):
        return None
    while tensor.op.type not in VARIABLE_OPS:
        op = tensor.op
        if op.type not in LOOPS and op.type not in ("Identity", "IdentityN") and not tfcompat.is_ref(tensor):
            return None
        tensor = op.inputs[tensor.value_index]
    return tensor


class EffectFinder:
    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._ops: Dict[tf.Operation, Effects] = {}
        self._functions: Dict[str, Effects] = {}

    def of(self, op: tf.Operation) -> Effects:
        if op not in self._ops:
            self._ops[op] = self._of_op(op)
        return self._ops[op]

    def of_node(self, node: NodeDef) -> Effects:
        if node.op in _BRANCHES or node.op in LOOPS or node.op in _CALLS:
            effects, first = PURE, int(node.op in _BRANCHES)  # a branch's first input picks the function
            for function in called_functions(node):
                inner = self._of_function(function.name)
                effects = effects.merged(inner, {index: index + first for index in inner.reads | inner.writes})
            return effects
        if tfcompat.function_definition(self._graph, node.op) is not None:
            return self._of_function(node.op)
        return self._of_primitive(node)

    def _of_op(self, op: tf.Operation) -> Effects:
        refs = frozenset(index for index, tensor in enumerate(op.inputs) if tfcompat.is_ref(tensor))
        if op.type == "Const" or op.type in _INERT:
            return PURE
        writes = frozenset(index for index in refs if tfcompat.takes_ref(op, index))
        effects = self.of_node(op.node_def)
        variables = {i: i for i in refs | effects.reads | effects.writes if variable_of(op.inputs[i]) is not None}
        return PURE.merged(effects, variables).merged(Effects(refs - writes, writes), variables)

    def _of_primitive(self, node: NodeDef) -> Effects:
        if node.op in _CHECKS:
            return Effects(acts=True)
        if node.op in _INERT or not tfcompat.op_definition(self._graph, node.op).is_stateful:
            return PURE
        if node.op in _READS:
            return Effects(reads=frozenset({0}))
        if node.op in STATELESS_FORMS:
            return Effects(draws=True)
        if "seed2" in node.attr:
            return Effects(unseedable=node.op, varies=True)
        if node.op in _LOOKUPS or node.op.endswith(_SET_UP):
            return Effects(varies=True)
        inputs = frozenset(index for index, name in enumerate(node.input) if not name.startswith("^"))
        only_writes = node.op.startswith("Resource") or node.op.endswith("VariableOp")
        return Effects(writes=inputs, acts=not only_writes, varies=True)

    def _of_function(self, name: str) -> Effects:
        if name not in self._functions:
            definition = tfcompat.function_definition(self._graph, name)
            assert definition is not None, f"the graph has no function {name}"
            nodes = {node.name: node for node in definition.node_def}
            arguments = {argument.name: index for index, argument in enumerate(definition.signature.input_arg)}
            effects = PURE
            for node in definition.node_def:
                sources: List[Tuple[int, str]] = [(i, _source(text, nodes)) for i, text in enumerate(node.input)]
                effects = effects.merged(self.of_node(node), {i: arguments[s] for i, s in sources if s in arguments})
            self._functions[name] = effects
        return self._functions[name]


def _source(text: str, nodes: Dict[str, NodeDef]) -> str:
    """Follow a function-body input, "argument" or "node:output:index", back through ops that hand handles on."""
    while text.count(":") == 2:
        name, _, index = text.split(":")
        if nodes[name].op not in LOOPS and nodes[name].op not in ("Identity", "IdentityN"):
            break
        text = nodes[name].input[int(index)]
    return text


PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


def nodes_within(graph: tf.Graph, node: NodeDef) -> Iterable[NodeDef]:
    """`node`, and those of the functions that it calls, at any depth."""
    yield node
    for name in [node.op] + [function.name for function in called_functions(node)]:
        definition = tfcompat.function_definition(graph, name)
        for inner in definition.node_def if definition else ():
            yield from nodes_within(graph, inner)


def chosen_seeds(op: tf.Operation) -> Tuple[int, int]:
    """The graph's seed and the op's, with -1 for an op seed that TensorFlow made up from the size of the graph."""
    seed, seed2 = op.get_attr("seed"), op.get_attr("seed2")
    is_made_up = op.graph.seed is not None and 0 < tfcompat.op_id(op) - seed2 <= 2
    return (seed, -1 if is_made_up else seed2)
