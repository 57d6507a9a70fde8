"""Makes each draw a function of the seed, the step, the micro-batch, the replica and the op, and of nothing else.

Random ops become their stateless forms, seeded with
    [hash(seed, number of the op) + step,  micro-batch * 2^36 + replica * 2^24 + earlier draws of the op in its loop]
so that schedules, cuts and recomputation cannot change a dropout mask.
"""

import hashlib
import random
from typing import Any, Dict, List, Sequence, Tuple, Union

from pipestages import tfcompat
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.kernels.operations import UNIFORM_DTYPES
from pipestages.graph.effects import LOOPS, STATELESS_FORMS, EffectFinder, chosen_seeds
from pipestages.graph.functions import edit_calls
from pipestages.graph.storage import RawVariable
from pipestages.graph.types import Integer
from pipestages.graph.walking import ancestors
from pipestages.tfcompat import FunctionDef, NodeDef, tf

_INT64 = tf.AttrValue(type=tf.int64.as_datatype_enum)
_PHILOX = 1
_REPLICA_STRIDE = 1_000_003
_MIXING_KEY = 0x02461E293EC8F720  # with which TensorFlow's stateless ops turn a seed into a key and a counter


class StepCounter:
    """Counts a pipeline's steps in this session. It initialises itself, so users never meet it."""

    def __init__(self, device: str) -> None:
        self._variable = RawVariable("step", tf.int64, [], device)
        self._value = tf.placeholder(tf.int64, [], "step")
        self._setter = self._variable.assign(self._value)

    def read(self) -> tf.Tensor:
        with tf.device(self._variable.device):
            is_set = tf.raw_ops.VarIsInitializedOp(resource=self._variable.handle)
            return tf.cond(is_set, self._variable.read, lambda: tf.constant(0, tf.int64))

    def write(self, step: tf.Tensor) -> tf.Operation:
        return self._variable.assign(step)

    def set(self, session: tf.Session, step: int) -> None:
        session.run(self._setter, {self._value: step})


def base_seed(step: tf.Tensor, micro_batch: Integer, replica: Integer) -> tf.Tensor:
    return tf.stack([step, tf.cast(micro_batch, tf.int64) * 2**36 + tf.cast(replica, tf.int64) * 2**24])


def for_replica(flow: Dataflow, op: tf.Operation, inputs: List[tf.Tensor], replica: Integer) -> List[tf.Tensor]:
    """Keras 3 and `tf.random.Generator` keep a seed in a variable, from which all replicas would draw alike."""
    if not op.type.startswith("Stateless") or (isinstance(replica, int) and not replica):
        return inputs
    names = [argument.name for argument in tfcompat.op_definition(op.graph, op.type).input_arg]
    place = next((names.index(name) for name in ("seed", "key") if name in names), None)
    if place is None or not _is_kept_seed(flow, op.inputs[place]):
        return inputs
    offset = tf.cast(tf.cast(replica, tf.int64) * _REPLICA_STRIDE, inputs[place].dtype)
    return [*inputs[:place], inputs[place] + offset, *inputs[place + 1 :]]


def _is_kept_seed(flow: Dataflow, seed: tf.Tensor) -> bool:
    """Whether it comes from a variable that a stage advances, and neither from data nor from another draw."""
    ops = ancestors([seed.op], lambda op: flow.rates.get(op) is Rate.MICRO_BATCH)
    is_derived = any(op.type.startswith(("Placeholder", "Stateless")) or flow.effects(op).draws for op in ops)
    return not is_derived and any(handle in flow.state for op in ops for handle in flow.variables(op))


class Seeder:
    def __init__(self, ops: Sequence[tf.Operation], finder: EffectFinder) -> None:
        drawing = sorted((op for op in ops if finder.of(op).draws), key=tfcompat.op_id)
        self._numbers = {op: number for number, op in enumerate(drawing)}
        self._unseeded = random.SystemRandom().getrandbits(64)

    def seed(self, op: tf.Operation, node: NodeDef, inputs: List[tf.Tensor], base: tf.Tensor) -> List[tf.Operation]:
        """Change `node` and `inputs`, which are to copy `op`. Return the ops that the copy has to wait for."""
        if op.type in STATELESS_FORMS:
            inputs.insert(_make_stateless(node), self._seed_of(op, base))
            return []
        # Threading a seed through nested functions would change all their signatures. Instead each random op in them
        # finds a variable of its own by name, which is set here.
        settings: List[tf.Operation] = []

        def edit(definition: FunctionDef) -> None:
            _keep_from_xla(definition)
            for inner in sorted(definition.node_def, key=lambda inner: inner.name):
                _keep_draws_in_order(inner)
                if inner.op in STATELESS_FORMS:
                    variable = RawVariable("seed", tf.int64, [2], base.device)
                    seeds = (inner.attr["seed"].i, inner.attr["seed2"].i)
                    settings.append(variable.assign(base + self._offset(seeds, self._numbers[op], len(settings))))
                    _draw_from_variable(definition, inner, variable.shared_name)

        _keep_draws_in_order(node)
        edit_calls(node, edit)
        return settings

    def compiled_uniform(self, op: tf.Operation, shape: tf.Tensor, base: tf.Tensor) -> tf.Tensor:
        """The very numbers that `seed` gives a RandomUniform, in ops that XLA can compile.

        XLA's own form mixes its seed and makes floats in other ways. Only its Philox bits are the same as TensorFlow's.
        """
        seed = tf.cast(self._seed_of(op, base), tf.uint64)
        key, high = tf.split(_philox([2], tf.constant([_MIXING_KEY], tf.uint64), seed, tf.uint64), 2)
        bits = _philox(shape, key, tf.concat([tf.zeros([1], tf.uint64), high], 0), tf.uint32)
        dtype = op.outputs[0].dtype
        steps = 2 ** UNIFORM_DTYPES[dtype]
        return tf.cast(tf.cast(tf.bitwise.bitwise_and(bits, steps - 1), tf.float32) * (1 / steps), dtype)

    def _seed_of(self, op: tf.Operation, base: tf.Tensor) -> tf.Tensor:
        # As in a plain graph, ops that were given the same seed draw alike: an image and its labels flip together.
        seeds = chosen_seeds(op)
        numbers = [] if any(seeds) and seeds[1] != -1 else [self._numbers[op]]
        return base + self._offset(seeds, *numbers)

    def _offset(self, seeds: Tuple[int, int], *numbers: int) -> tf.Tensor:
        text = repr((seeds if any(seeds) else self._unseeded, numbers))
        return tf.constant([int(hashlib.sha256(text.encode()).hexdigest()[:15], 16), 0], tf.int64)


def _philox(shape: Any, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=dtype)


def _keep_draws_in_order(node: NodeDef) -> None:
    _keep_from_xla(node)
    if node.op in LOOPS:
        node.attr["parallel_iterations"].i = 1


def _keep_from_xla(node_or_function: Union[NodeDef, FunctionDef]) -> None:
    """XLA draws other numbers, and cannot find a variable by name."""
    for name in {"_XlaMustCompile", "_XlaCompile"} & set(node_or_function.attr):
        del node_or_function.attr[name]


def _make_stateless(node: NodeDef) -> int:
    """Return where the seed goes among the inputs."""
    node.op = STATELESS_FORMS[node.op]
    if "Tout" in node.attr:
        node.attr["dtype"].type = node.attr["Tout"].type
    for name in {"seed", "seed2", "Tout"} & set(node.attr):
        del node.attr[name]
    node.attr["Tseed"].CopyFrom(_INT64)
    node.attr["_XlaCompile"].b = False  # XLA's stateless ops draw other numbers
    arguments = tfcompat.op_definition(tf.get_default_graph(), node.op).input_arg
    return [argument.name for argument in arguments].index("seed")


def _draw_from_variable(definition: FunctionDef, node: NodeDef, shared_name: str) -> None:
    def add(suffix: str, op_type: str, inputs: List[str], **attributes: tf.AttrValue) -> str:
        named: Dict[str, tf.AttrValue] = dict(attributes, dtype=_INT64)
        return definition.node_def.add(name=f"{node.name}/{suffix}", op=op_type, input=inputs, attr=named).name

    shape, name = tf.AttrValue(shape=tf.TensorShape([2]).as_proto()), tf.AttrValue(s=shared_name.encode())
    handle = add("variable", "VarHandleOp", [], shape=shape, shared_name=name) + ":resource:0"
    seed = add("seed", "ReadVariableOp", [handle])
    one = add("one", "Const", [], value=tf.AttrValue(tensor=tf.make_tensor_proto([0, 1], tf.int64)))
    advance = add("advance", "AssignAddVariableOp", [handle, one + ":output:0", "^" + seed])
    inputs = list(node.input)
    inputs.insert(_make_stateless(node), seed + ":value:0")
    node.input[:] = inputs + ["^" + advance]
