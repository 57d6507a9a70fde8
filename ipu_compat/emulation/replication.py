"""Cross-replica ops. In a pipeline or a replicated loop they are the engine's; elsewhere `ReplicaValues` does them."""

from typing import Any, Callable, Optional

from ipu_compat.emulation import attempts
from ipu_compat.emulation.attempts import Form
from ipu_compat.emulation.computation import Computation, current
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
    if replica_count() == 1:
        return False
    building = current()
    if building is not None:  # the engine's replicas cannot meet, or feed, in a loop inside its stage
        attempts.leave(Form.ENGINE, building.attempts[:-1] if engine.current_trace() else [])
    return engine.current_trace() is None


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


def all_gather(x: tf.Tensor) -> tf.Tensor:
    """The value that each replica has, on a new first axis, in every replica."""
    replicas = replica_count()
    if replicas == 1:
        return x[None]
    is_own = tf.reshape(tf.equal(tf.range(replicas), replica_index()), [replicas] + [1] * x.shape.rank)
    return cross_replica_sum(tf.where_v2(is_own, x[None], tf.zeros([], x.dtype)))


def own_row(stacked: tf.Tensor) -> tf.Tensor:
    """Outside the engine, give each replica its row."""
    building = _building()
    attempts.leave(Form.UNIFORM, building.attempts)
    return building.replica_values.split(stacked, replica_count())


def all_rows(tensor: tf.Tensor) -> tf.Tensor:
    """Outside the engine, the value that each replica has."""
    return _building().replica_values.stack(tensor, replica_count())


def _building() -> Computation:
    building = current()
    if building is None or not attempts.is_directly_in(building.attempts, building.graph):
        raise NotSupported(
            f"With {replica_count()} replicas, queues and cross-replica ops are not supported inside a tf.cond or a "
            "tf.while_loop. Move them out, or use loops.while_loop."
        )
    return building


def _group_sum(x: tf.Tensor, size: int) -> tf.Tensor:
    replicas = replica_count()
    if size < 1 or replicas % size:
        raise ValueError(f"replica_group_size is {size}, which does not divide the {replicas} replicas.")
    if not _building().replica_values.differs(x):
        return x * size
    stacked = tf.raw_ops.PreventGradient(
        input=all_rows(x), message="replicas are differentiated in loops and pipelines"
    )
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
