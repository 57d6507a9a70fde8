"""Cross-replica sums and means inside a stage."""

from typing import Any, List, Sequence

from pipestages.engine import marks
from pipestages.engine.couriers import Couriers
from pipestages.engine.placement import Placement
from pipestages.engine.position import Position
from pipestages.engine.storage import Pile, Scratch
from pipestages.tfcompat import tf


class Exchange:
    """The cross-replica ops between two parts of a segment.

    Every replica hands its inputs to every copy. The first lane of a copy to need the results waits for all inputs and
    reduces them in replica order, so the rounding does not depend on how replicas are folded.
    """

    def __init__(self, ops: Sequence[tf.Operation], stage: int, placement: Placement, couriers: Couriers) -> None:
        self.ops, self._placement = ops, placement
        like = [op.inputs[0] for op in ops]
        devices = placement.of_stage(stage)
        self._inboxes = [[Pile(like, device) for _ in devices] for device in devices]
        self._entrances = [
            [couriers.entrance(like, source, target, inbox[copy]) for target, inbox in zip(devices, self._inboxes)]
            for copy, source in enumerate(devices)
        ]
        self._results = [[Scratch("exchange", tensor.dtype, None, device) for tensor in like] for device in devices]

    def begin_run(self) -> List[tf.Operation]:
        return [pile.clear() for inbox in self._inboxes for pile in inbox]

    def put(self, tensors: Sequence[tf.Tensor], at: Position) -> List[tf.Operation]:
        return [entrance.put(tensors) for entrance in self._entrances[at.copy]]

    def get(self, at: Position) -> List[tf.Tensor]:
        reduced = tf.cond(tf.equal(at.lane, 0), lambda: self._reduce(at.copy), tf.no_op)
        with tf.control_dependencies([reduced]):
            return [group_result(op, result.read(), at.replica) for op, result in zip(self.ops, self._results[at.copy])]

    def _reduce(self, copy: int) -> tf.Operation:
        received = zip(*[pile.get_many(self._placement.fold) for pile in self._inboxes[copy]])
        writes = []
        for op, result, copies in zip(self.ops, self._results[copy], received):
            size = marks.mark_of(op).number
            groups = tf.reshape(
                tf.stack(copies, 1), [self._placement.replicas // size, size] + op.inputs[0].shape.as_list()
            )
            writes.append(result.assign(tf.reduce_sum(groups, 1)))
        return tf.group(writes)


def group_result(op: tf.Operation, sums: tf.Tensor, replica: Any) -> tf.Tensor:
    """What the cross-replica `op` gives `replica`, from the sums of all groups."""
    meaning, size = marks.mark_of(op)
    total = tf.gather(sums, replica // size)
    if meaning is marks.Meaning.SUM or size == 1:
        return total
    return total // size if total.dtype.is_integer else total / size
