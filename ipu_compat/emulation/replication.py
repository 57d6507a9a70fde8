"""Cross-replica ops. In a pipeline or a replicated loop they are the engine's; elsewhere `ReplicaValues` does them."""

from typing import Any, Callable, Optional

from ipu_compat.emulation.computation import current
from ipu_compat.emulation.replica_values import ReplicaValues
from ipu_compat.symbols import NotSupported
from pipestages import engine, tfcompat
from pipestages.tfcompat import tf


def replica_count() -> int:
    """The replicas of what is being built. From here on the count cannot change."""
    building, context = current(), engine.current_trace()
    settled = 1 if building is None else building.settle_replicas()
    return settled if context is None else context.replicas


def replicated_outside_engine() -> bool:
    """Whether there are several replicas here, and the engine does not see to them."""
    return replica_count() > 1 and engine.current_trace() is None


def replica_index() -> tf.Tensor:
    return own_row(tf.range(replica_count())) if replicated_outside_engine() else engine.replica_index()


def cross_replica_sum(x: Any, group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    if replicated_outside_engine():
        return tf.identity(_group_sum(tf.convert_to_tensor(x), group_size or replica_count()), name)
    return _in_engine(engine.cross_replica_sum, x, group_size, name)


def cross_replica_mean(x: Any, group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    if replicated_outside_engine():
        total, size = cross_replica_sum(x, group_size), group_size or replica_count()
        return tf.identity(total / size if total.dtype.is_floating else total // size, name)
    return _in_engine(engine.cross_replica_mean, x, group_size, name)


def own_row(stacked: tf.Tensor) -> tf.Tensor:
    """Outside the engine, give each replica its row."""
    return _replica_values().split(stacked, replica_count())


def all_rows(tensor: tf.Tensor) -> tf.Tensor:
    """Outside the engine, the value that each replica has."""
    stacked = _replica_values().stack(tensor)
    return tf.stack([tensor] * replica_count()) if stacked is None else stacked


def _replica_values() -> ReplicaValues:
    building = current()
    if building is None or not tfcompat.at_top_level(tf.get_default_graph()):
        raise NotSupported(
            f"With {replica_count()} replicas, queues and cross-replica ops are not supported inside a conditional or "
            "a loop with a condition. Use loops.repeat, at the top level of the computation."
        )
    return building.replica_values


def _group_sum(x: tf.Tensor, size: int) -> tf.Tensor:
    replicas = replica_count()
    if size < 1 or replicas % size:
        raise ValueError(f"replica_group_size is {size}, which does not divide the {replicas} replicas.")
    stacked = _replica_values().stack(x)
    if stacked is None:
        return x * size
    stacked = tf.raw_ops.PreventGradient(input=stacked, message="replicas are differentiated in loops and pipelines")
    if size == replicas:
        return tf.reduce_sum(stacked, 0)
    groups = [replica // size for replica in range(replicas)]
    return own_row(tf.gather(tf.unsorted_segment_sum(stacked, groups, replicas // size), groups))


def _in_engine(join: Callable[..., tf.Tensor], x: Any, group_size: Optional[int], name: Optional[str]) -> tf.Tensor:
    context = engine.current_trace()
    if context is not None and context.replicas > 1 and tfcompat.is_tensor(x) and x.graph is context.graph:
        # Replicas cannot meet in a conditional, such as that of gradient accumulation, but they can just before it.
        with context.graph.as_default():
            return join(x, group_size, name)
    return join(x, group_size, name)
