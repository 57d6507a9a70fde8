"""Two ways to run part of a `TracingGraph` on the variables that it stands for."""

import itertools
import weakref
from typing import Any, Dict, List, Sequence

from pipestages import tfcompat
from pipestages.errors import UserError
from pipestages.graph.effects import EffectFinder, called_functions, nodes_within
from pipestages.graph.functions import always_run, define
from pipestages.graph.walking import in_order, sources
from pipestages.session import Session, session_config
from pipestages.tfcompat import FunctionDef, tf, tracing_graph
from pipestages.tfcompat.tracing_graph import TracingGraph

_BRANCHING = ("If", "StatelessIf", "Case", "StatelessCase")
_numbers = itertools.count()


class FunctionCall:
    """A function that takes the variables' own handles. It runs eagerly, or as one op of the caller's graph."""

    def __init__(
        self, graph: TracingGraph, arguments: Sequence[tf.Tensor], results: Sequence[tf.Tensor], end: tf.Operation
    ) -> None:
        self._graph, self._arguments, self._results = graph, arguments, results
        needed = dict.fromkeys(in_order([end, *(tensor.op for tensor in results)], sources))
        captured = [pair for pair in graph.outer_tensors if pair[1].op.type != "Const" and pair[1].op in needed]
        self._captured, inner = [outer for outer, _ in captured], [*arguments, *(inner for _, inner in captured)]
        given = {tensor.op for tensor in inner}
        ops = [op for op in needed if op not in given]
        self._main = _definition(ops, inner, results, end)
        self._library = _library(graph, self._main)
        config = session_config(graph, tf.ConfigProto(allow_soft_placement=True))
        self._config = config.SerializeToString()
        if tfcompat.is_eager_outside():
            for definition in [*self._library, self._main]:
                tracing_graph.register_eagerly(definition)
            own = [(op.get_attr("shared_name"), op.device) for op in ops if op.type == "VarHandleOp"]
            weakref.finalize(self, tracing_graph.release_eagerly, self._main.signature.name, own).atexit = False

    def __call__(self, *arguments: Any) -> List[tf.Tensor]:
        inputs = [tf.convert_to_tensor(value, like.dtype) for value, like in zip(arguments, self._arguments)]
        inputs, name = inputs + self._captured, self._main.signature.name
        if tf.executing_eagerly():
            return tracing_graph.call_eagerly(name, inputs, len(self._results), self._config)
        graph = tf.get_default_graph()
        for definition in [*self._library, self._main]:
            if tfcompat.function_definition(graph, definition.signature.name) is None:
                tfcompat.add_function(graph, definition)
        graph.add_to_collection(("pipestages", "calls"), self)  # which keeps the function alive
        dtypes = [tensor.dtype for tensor in self._results]
        outputs = tf.raw_ops.StatefulPartitionedCall(args=inputs, Tout=dtypes, f=name, config_proto=self._config)
        return _shaped(outputs, self._results)


class Loader:
    """Sets a session's variables to the values of those that they stand for."""

    def __init__(self, graph: TracingGraph) -> None:
        self._pairs = [(outer, inner) for outer, inner in graph.outer_tensors if inner.op.type != "Const"]
        self.tensors = [inner for _, inner in self._pairs]
        self.placeholders: List[tf.Tensor] = []
        self.assignments: Dict[tf.Tensor, tf.Operation] = {}
        for _, inner in self._pairs:
            if inner.op.type == "VarHandleOp":
                with graph.as_default():
                    self.placeholders.append(tf.placeholder(inner.op.get_attr("dtype")))
                    self.assignments[inner] = tf.raw_ops.AssignVariableOp(resource=inner, value=self.placeholders[-1])
            elif inner.dtype in (tf.resource, tf.variant):
                raise UserError(
                    f"{inner.consumers()[0].name} uses a resource that is no variable, such as a lookup table, which "
                    "cannot be copied to a cluster or into a trial. Apply it to the data before that reaches the model."
                )
            else:
                self.placeholders.append(inner)

    def values(self) -> List[tf.Tensor]:
        """For `placeholders`. Call it outside the graph."""
        return [
            tf.raw_ops.ReadVariableOp(resource=outer, dtype=like.dtype) if outer.dtype == tf.resource else outer
            for (outer, _), like in zip(self._pairs, self.placeholders)
        ]


class SessionCall:
    """Runs in a session, as a cluster needs. No handle leaves its process, so the variables' values go in and out."""

    def __init__(
        self, graph: TracingGraph, arguments: Sequence[tf.Tensor], results: Sequence[tf.Tensor], end: tf.Operation
    ) -> None:
        self._arguments, self._results, self._end = arguments, results, end
        effects = EffectFinder(graph).of
        written = {op.inputs[index] for op in graph.get_operations() for index in effects(op).writes}
        self._written = [outer for outer, inner in graph.outer_tensors if inner in written]
        self._loader = Loader(graph)
        with graph.as_default(), tf.control_dependencies([end]):
            handles = [inner for _, inner in graph.outer_tensors if inner in written]
            self._new = [tf.raw_ops.ReadVariableOp(resource=h, dtype=h.op.get_attr("dtype")) for h in handles]
        self._session = Session(graph=graph)

    def __call__(self, *arguments: Any) -> List[tf.Tensor]:
        inputs = [tf.convert_to_tensor(value, like.dtype) for value, like in zip(arguments, self._arguments)]
        dtypes = [tensor.dtype for tensor in (*self._new, *self._results)]
        outputs = tf.nest.flatten(tf.numpy_function(self._run, inputs + self._loader.values(), dtypes))
        writes = [tf.raw_ops.AssignVariableOp(resource=h, value=value) for h, value in zip(self._written, outputs)]
        with tf.control_dependencies([] if tf.executing_eagerly() else writes):
            return _shaped([tf.identity(output) for output in outputs[len(self._new) :]], self._results)

    def _run(self, *values: Any) -> List[Any]:
        feed = dict(zip([*self._arguments, *self._loader.placeholders], values))
        self._session.run(list(self._loader.assignments.values()), feed)
        return self._session.run([self._end, *self._new, *self._results], feed)[1:]


def _definition(
    ops: Sequence[tf.Operation], arguments: Sequence[tf.Tensor], results: Sequence[tf.Tensor], end: tf.Operation
) -> FunctionDef:
    definition = define({op: op.name for op in ops}, arguments, results)
    definition.signature.name = f"pipestages_step_{next(_numbers)}"
    _shield(definition)
    always_run(definition, end.name)
    for index, tensor in enumerate(arguments):
        if tensor.dtype != tf.resource:
            definition.arg_attr[index].attr["_output_shapes"].list.shape.append(tensor.shape.as_proto())
    groups = {b"loc:@" + op.name.encode() for op in ops}
    for node in definition.node_def:
        if "_class" in node.attr and not groups.issuperset(node.attr["_class"].list.s):
            del node.attr["_class"]
    return definition


def _shield(definition: FunctionDef) -> None:
    """Keep a calling function's rewrites and ordering out of the loops. The call has rewrites of its own."""
    definition.attr["_noinline"].b = True
    definition.attr["_tf_data_function"].b = True  # the one mark for which Grappler leaves a function alone
    # Its last pass still moves whatever only a conditional uses into the branch, even the op that enters a loop.
    for node in definition.node_def:
        if node.op in _BRANCHING:
            node.input.extend(sorted({"^" + name.split(":")[0] for name in node.input if ":" in name} - {*node.input}))


def _library(graph: tf.Graph, main: FunctionDef) -> List[FunctionDef]:
    """The functions that `main` calls, each after those that it calls itself."""
    nodes = [inner for node in main.node_def for inner in nodes_within(graph, node)]
    names = [name for node in nodes for name in [node.op, *(function.name for function in called_functions(node))]]
    found = [tfcompat.function_definition(graph, name) for name in dict.fromkeys(reversed(names))]
    return [definition for definition in found if definition is not None]


def _shaped(outputs: Sequence[tf.Tensor], like: Sequence[tf.Tensor]) -> List[tf.Tensor]:
    for output, result in zip(outputs, like):
        output.set_shape(result.shape)
    return list(outputs)
