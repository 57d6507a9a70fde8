"""Collectors: buffers for the tensors that segments give the outfeed or the update, until the end of the step."""

from typing import Callable, List, Sequence

from pipestages.cluster import host_device
from pipestages.core.options import ReductionMethod
from pipestages.engine.buffers.accumulators import Accumulator, Reduction
from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.buffers.packing import Packing
from pipestages.engine.devices.placement import Placement
from pipestages.engine.trace.gradients import Term
from pipestages.graph.storage import BatchQueue, Channel
from pipestages.graph.types import Integer
from pipestages.tfcompat import tf


class Collector:
    """Keeps the tensors of all `count` micro-batches of each replica, or with `last_only` those of the last.

    They wait beside `stage`, and travel to the host together.
    """

    def __init__(
        self, like: Sequence[tf.Tensor], count: Integer, stage: int, placement: Placement, last_only: bool = False
    ) -> None:
        self.packing = Packing(like)
        self._count, self._placement, self._last_only = count, placement, last_only
        self._queues = [BatchQueue(self.packing.specs(), device) for device in placement.of_stage(stage)]

    def begin_run(self) -> List[tf.Operation]:
        return [queue.clear() for queue in self._queues]

    def begin_step(self) -> List[tf.Operation]:
        return []

    def put(self, tensors: Sequence[tf.Tensor], at: MicroBatch) -> tf.Operation:
        def put() -> tf.Operation:
            return self._queues[at.copy].put(self.packing.pack(tensors))

        return _if_last(at, self._count, put) if self._last_only else put()

    def take(self) -> List[tf.Tensor]:
        """The packed tensors, each as [micro-batches, replicas, ...]."""
        entries = 1 if self._last_only else self._count
        copies = [queue.get_many(entries * self._placement.fold) for queue in self._queues]
        with tf.device(host_device()):
            return [_by_replica(tensors, entries, self._placement) for tensors in zip(*copies)]


class PaddedSumCollector(Collector):
    """Sums tensors whose shapes are not known in advance."""

    def take(self) -> List[tf.Tensor]:
        packed = super().take()
        sums = [tf.reduce_sum(tensor, 0, keepdims=True) for tensor in packed[: self.packing.size]]
        return sums + [tf.reduce_max(shapes, 0, keepdims=True) for shapes in packed[self.packing.size :]]


class SumCollector:
    """Sums tensors over each replica's micro-batches, in constant memory."""

    def __init__(self, like: Sequence[tf.Tensor], stage: int, placement: Placement) -> None:
        self._placement = placement
        self._sums = [Accumulator(tensor, stage, Reduction(ReductionMethod.SUM, 1, placement)) for tensor in like]

    def begin_run(self) -> List[tf.Operation]:
        return []

    def begin_step(self) -> List[tf.Operation]:
        return [reset for accumulator in self._sums for reset in accumulator.reset()]

    def put(self, tensors: Sequence[tf.Tensor], at: MicroBatch) -> tf.Operation:
        return tf.group([accumulator.add([Term(tensor)], at) for accumulator, tensor in zip(self._sums, tensors)])

    def take(self) -> List[tf.Tensor]:
        placement, local_ranks = self._placement, tf.range(self._placement.fold)
        taken = []
        for accumulator in self._sums:
            copies = [accumulator.total(copy, local_ranks) for copy in range(placement.copies)]
            taken.append(_by_replica(copies if placement.fold > 1 else [t[None] for t in copies], 1, placement))
        return taken


class LastValues:
    """The tensors of each replica's last micro-batch, for the update. Only folded replicas need them stacked."""

    def __init__(self, like: Sequence[tf.Tensor], count: Integer, stage: int, placement: Placement) -> None:
        self._count = count
        self._stack = Collector(like, count, stage, placement, last_only=True) if placement.fold > 1 else None
        self._channels = [] if self._stack else [Channel(like, device) for device in placement.of_stage(stage)]

    def begin_run(self) -> List[tf.Operation]:
        return self._stack.begin_run() if self._stack else [channel.clear() for channel in self._channels]

    def put(self, tensors: Sequence[tf.Tensor], at: MicroBatch) -> tf.Operation:
        if self._stack:
            return self._stack.put(tensors, at)
        return _if_last(at, self._count, lambda: self._channels[at.copy].put(tensors))

    def take(self) -> Callable[[Integer], List[tf.Tensor]]:
        """A function from a replica's number to its tensors."""
        if not self._stack:
            return [channel.get() for channel in self._channels].__getitem__
        packing, packed = self._stack.packing, self._stack.take()
        return lambda replica: packing.unpack([tensor[0, replica] for tensor in packed])


def _if_last(at: MicroBatch, count: Integer, put: Callable[[], tf.Operation]) -> tf.Operation:
    return tf.cond(tf.equal(at.micro_batch, count - 1), lambda: tf.group(put()), tf.no_op)


def _by_replica(copies: Sequence[tf.Tensor], entries: Integer, placement: Placement) -> tf.Tensor:
    """Interleave the copies' [turns, ...] into [entries, replicas, ...]."""
    if len(copies) > 1 and not copies[0].shape[1:].is_fully_defined():
        largest = tf.reduce_max([tf.shape(tensor) for tensor in copies], 0)
        copies = [tf.pad(t, tf.stack([tf.zeros_like(largest), largest - tf.shape(t)], 1)) for t in copies]
    return tf.reshape(tf.stack(copies, 1), tf.concat([[entries, placement.replicas], tf.shape(copies[0])[1:]], 0))
