"""Marks: identity ops that tell the engine where a stage, a checkpoint or a collective is. Also the trace's context."""

import enum
from dataclasses import dataclass, field
from typing import Any, Callable, List, NamedTuple, Optional, Tuple

from pipestages import tfcompat
from pipestages.core.trace_scope import TraceScope
from pipestages.tfcompat import nest, tf

ATTRIBUTE = "_pipestages_mark"


class Meaning(enum.Enum):
    ARRIVAL = "arrival"  # a value enters a stage; the number is the stage that it comes from
    GRADIENT = "gradient"  # a gradient enters the stage with this number
    CHECKPOINT = "checkpoint"
    SUM = "sum"  # across groups of this many replicas
    MEAN = "mean"
    REPLICA = "replica"
    POSITION = "position"  # of the micro-batch in its step, among those of all replicas


ACROSS_REPLICAS = (Meaning.SUM, Meaning.MEAN)
NUMBERS = (Meaning.REPLICA, Meaning.POSITION)  # the lowering fills these in


class Mark(NamedTuple):
    meaning: Optional[Meaning]
    number: int = 0


@dataclass(frozen=True, eq=False)
class Enqueue:
    """A call of an outfeed's `enqueue`. `op` stands for it in the trace."""

    store: Any
    op: tf.Operation
    tensors: Tuple[tf.Tensor, ...]
    accumulate: bool = False


@dataclass
class TraceContext:
    """The state of one trace, which the calls that user code makes into pipestages read and add to.

    Attributes:
        start_next_stage: lets one stage's function trace the later stages too.
        after_stages: called with the `Trace` once all stages are traced, and before anything is differentiated.
        threads: those inside a kernel, if the pipeline is to run where they cannot be chosen.
        keeps_rows: hand the optimizer a sparse gradient as one, with the rows of all micro-batches.
    """

    graph: tf.Graph
    replicas: int
    enqueues: List[Enqueue] = field(default_factory=list)
    skips: List[tf.Tensor] = field(default_factory=list)
    start_next_stage: Optional[Callable[[], None]] = None
    after_stages: Optional[Callable[[Any], None]] = None
    keeps_rows: bool = False
    threads: Optional[int] = None


_scope: TraceScope[TraceContext] = TraceScope()
current_trace, tracing = _scope.current, _scope.entered


def mark(tensor: tf.Tensor, meaning: Meaning, number: int = 0, name: Optional[str] = None) -> tf.Tensor:
    graph, value = tf.get_default_graph(), tf.AttrValue(s=f"{meaning.value}:{number}".encode())
    with tfcompat.attribute_scope(graph, {ATTRIBUTE: value}), graph.gradient_override_map(
        {"Identity": "PipestagesMark"}
    ):
        return tf.raw_ops.Identity(input=tensor, name=name or meaning.value)


def mark_of(op: tf.Operation) -> Mark:
    return read_mark(op.node_def) if op.type == "Identity" else Mark(None)


def is_cross_replica(op: tf.Operation) -> bool:
    return mark_of(op).meaning in ACROSS_REPLICAS


def read_mark(node: tfcompat.NodeDef) -> Mark:
    if node.op != "Identity" or ATTRIBUTE not in node.attr:
        return Mark(None)
    meaning, number = node.attr[ATTRIBUTE].s.decode().split(":")
    return Mark(Meaning(meaning), int(number))


@tf.RegisterGradient("PipestagesMark")
def _gradient(op: tf.Operation, gradient: Any) -> Any:
    meaning, number = mark_of(op)
    if meaning is Meaning.ARRIVAL and isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(mark(gradient.values, Meaning.GRADIENT, number), gradient.indices, gradient.dense_shape)
    if meaning is Meaning.ARRIVAL:
        return mark(gradient, Meaning.GRADIENT, number)
    return mark(tf.convert_to_tensor(gradient), meaning, number) if meaning in ACROSS_REPLICAS else gradient


def cross_replica_sum(x: Any, group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    return _across_replicas(Meaning.SUM, x, group_size, name)


def cross_replica_mean(x: Any, group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    return _across_replicas(Meaning.MEAN, x, group_size, name)


def _across_replicas(meaning: Meaning, x: Any, group_size: Optional[int], name: Optional[str]) -> tf.Tensor:
    context, x = current_trace(), tf.convert_to_tensor(x)
    if context is None or context.replicas == 1 or group_size == 1:
        return tf.identity(x, name)
    if group_size and (group_size < 0 or context.replicas % group_size):
        raise ValueError(f"replica_group_size is {group_size}, which does not divide the {context.replicas} replicas.")
    return mark(x, meaning, group_size or context.replicas, name)


def replica_index() -> tf.Tensor:
    context, zero = current_trace(), tf.constant(0)
    if context is None or context.replicas == 1:
        return zero
    return mark(tf.raw_ops.Snapshot(input=zero), Meaning.REPLICA)  # the Snapshot hides the 0 from constant folding


def position_in_step() -> tf.Tensor:
    """The number of this micro-batch in its step, from 0. The replicas take the micro-batches in turn."""
    context = current_trace()
    return mark(tf.raw_ops.Snapshot(input=tf.constant(0)), Meaning.POSITION, context.replicas if context else 1)


def apply_across_replicas(opt: tf.train.Optimizer, pairs: List[Any], *args: Any, **kwargs: Any) -> tf.Operation:
    context = current_trace()
    if context is not None and context.replicas > 1:
        pairs = [(None if gradient is None else _mean(gradient, context), variable) for gradient, variable in pairs]
    return opt.apply_gradients(pairs, *args, **kwargs)


def _mean(gradient: Any, context: TraceContext) -> Any:
    if context.keeps_rows and isinstance(gradient, tf.IndexedSlices):  # its accumulator has all replicas' rows already
        return tf.IndexedSlices(*map(cross_replica_mean, (gradient.values, gradient.indices)), gradient.dense_shape)
    return cross_replica_mean(gradient)


def recomputation_checkpoint(tensors: Any, name: Optional[str] = None) -> Any:
    return nest.map_structure(lambda value: mark(tf.convert_to_tensor(value), Meaning.CHECKPOINT, name=name), tensors)


def skip_step_if(condition: tf.Tensor) -> None:
    context = current_trace()
    if context is not None:
        if tf.get_default_graph() is not context.graph:
            raise ValueError("skip_step_if cannot be called inside a conditional, a loop or a tf.function.")
        context.skips.append(tf.convert_to_tensor(condition, tf.bool))
