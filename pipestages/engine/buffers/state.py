"""Variables that stages write, such as batch-norm averages.

Stages work on working copies, and the variable itself changes only when the step has succeeded. That is why a step
which fails, runs out of data or is skipped leaves it as it was.
"""

from typing import List, Optional

from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.devices.placement import Placement
from pipestages.graph.storage import RawVariable, held_by
from pipestages.tfcompat import tf


class StageVariable:
    """Each copy has one working copy. Folded replicas swap their values in and out of it as they take turns."""

    def __init__(self, handle: tf.Tensor, stage: int, placement: Placement) -> None:
        self.handle, self._placement = handle, placement
        like = held_by(handle.op)
        self._dtype, shape = like.dtype, like.shape
        devices = placement.of_stage(stage)
        self.working_copies = [RawVariable("working_copy", self._dtype, shape, device) for device in devices]
        folded = tf.TensorShape([placement.fold]).concatenate(shape)
        self._per_replica = [
            RawVariable("local_ranks", self._dtype, folded, device) for device in devices if placement.fold > 1
        ]

    def begin_step(self, handle: tf.Tensor) -> List[tf.Operation]:
        """Give every working copy the value of `handle`, which is the variable's own except in a trial."""
        with tf.device(self.handle.device):
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=self._dtype)
            if not self._per_replica:
                return [working_copy.assign(value) for working_copy in self.working_copies]
            folded = tf.broadcast_to(value, tf.concat([[self._placement.fold], tf.shape(value)], 0))
        return [local_ranks.assign(folded) for local_ranks in self._per_replica]

    def swap_in(self, at: MicroBatch) -> List[tf.Operation]:
        if not self._per_replica:
            return []
        value = tf.raw_ops.ResourceGather(
            resource=self._per_replica[at.copy].handle, indices=at.local_rank, dtype=self._dtype
        )
        return [self.working_copies[at.copy].assign(value)]

    def swap_out(self, at: MicroBatch) -> List[tf.Operation]:
        if not self._per_replica:
            return []
        value = self.working_copies[at.copy].read()[None]
        return [
            tf.raw_ops.ResourceScatterUpdate(
                resource=self._per_replica[at.copy].handle, indices=[at.local_rank], updates=value
            )
        ]

    def average_replicas(self) -> List[tf.Operation]:
        """Leave the replicas' mean in the first working copy, which is the one that the update sees."""
        if self._placement.replicas == 1:
            return []
        with tf.device(self.working_copies[0].device):
            copies = [local_ranks.read() for local_ranks in self._per_replica] or [
                working_copy.read()[None] for working_copy in self.working_copies
            ]
            return [self.working_copies[0].assign(_mean(tf.concat(copies, 0), self._placement.replicas))]

    def commit(self, skipped: Optional[tf.Tensor]) -> tf.Operation:
        with tf.device(self.handle.device):
            value = self.working_copies[0].read()
            if skipped is not None:
                before = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self._dtype)
                value = tf.raw_ops.Select(condition=skipped, x=before, y=value)
            return tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


def _mean(values: tf.Tensor, count: int) -> tf.Tensor:
    """Exact where the replicas agree, as on a counter. Values that have no mean are taken from the first replica."""
    dtype, first = values.dtype, values[0]
    if dtype.is_floating or dtype.is_complex:
        return tf.where_v2(tf.reduce_all(tf.equal(values, first), 0), first, tf.reduce_mean(values, 0))
    if not dtype.is_integer:
        return first
    wide = tf.cast(values, tf.int64)
    return tf.cast(wide[0] + tf.reduce_sum(wide - wide[0], 0) // count, dtype)
