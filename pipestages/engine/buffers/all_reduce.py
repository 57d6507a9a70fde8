"""Cross-replica sums and means inside a stage."""

from typing import List, Sequence

from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.devices.placement import Placement
from pipestages.engine.devices.transfers import Transfers
from pipestages.engine.trace import marks
from pipestages.graph.storage import BatchQueue, RawVariable
from pipestages.graph.types import Integer
from pipestages.tfcompat import tf


class AllReduce:
    """The cross-replica ops between two parts of a segment.

    Every replica hands its inputs to every copy. A copy's first replica to need the results waits for all inputs and
    reduces them in replica order, so the rounding does not depend on how replicas are folded.
    """

    def __init__(self, ops: Sequence[tf.Operation], stage: int, placement: Placement, transfers: Transfers) -> None:
        self.ops, self._placement = ops, placement
        like = [op.inputs[0] for op in ops]
        devices = placement.of_stage(stage)
        self._inboxes = [[BatchQueue(like, device) for _ in devices] for device in devices]
        self._senders = [
            [transfers.sender(like, source, target, inbox[copy]) for target, inbox in zip(devices, self._inboxes)]
            for copy, source in enumerate(devices)
        ]
        self._results = [
            [RawVariable("all_reduce", tensor.dtype, None, device) for tensor in like] for device in devices
        ]

    def begin_run(self) -> List[tf.Operation]:
        return [queue.clear() for inbox in self._inboxes for queue in inbox]

    def put(self, tensors: Sequence[tf.Tensor], at: MicroBatch) -> List[tf.Operation]:
        return [sender.put(tensors) for sender in self._senders[at.copy]]

    def get(self, at: MicroBatch) -> List[tf.Tensor]:
        reduced = tf.cond(tf.equal(at.local_rank, 0), lambda: self._reduce(at.copy), tf.no_op)
        with tf.control_dependencies([reduced]):
            return [group_result(op, result.read(), at.replica) for op, result in zip(self.ops, self._results[at.copy])]

    def _reduce(self, copy: int) -> tf.Operation:
        received = zip(*[queue.get_many(self._placement.fold) for queue in self._inboxes[copy]])
        writes = []
        for op, result, copies in zip(self.ops, self._results[copy], received):
            size = marks.mark_of(op).number
            groups = tf.reshape(
                tf.stack(copies, 1), [self._placement.replicas // size, size] + op.inputs[0].shape.as_list()
            )
            writes.append(result.assign(tf.reduce_sum(groups, 1)))
        return tf.group(writes)


def group_result(op: tf.Operation, sums: tf.Tensor, replica: Integer) -> tf.Tensor:
    """What the cross-replica `op` gives `replica`, from the sums of all groups."""
    meaning, size = marks.mark_of(op)
    total = tf.gather(sums, replica // size)
    if meaning is marks.Meaning.SUM or size == 1:
        return total
    return total // size if total.dtype.is_integer else total / size
