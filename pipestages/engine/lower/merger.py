"""Takes the products that `merge_weight_gradients` has set aside, for several micro-batches at once."""

from typing import Dict, List, Sequence

from pipestages.engine.buffers.accumulators import Accumulator
from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.devices.placement import Placement
from pipestages.engine.lower.copier import Copier
from pipestages.engine.partition.merging import row_operands
from pipestages.engine.partition.segments import PartialGradient, Segment
from pipestages.engine.trace.gradients import Term
from pipestages.graph.storage import Stash
from pipestages.tfcompat import tf


class Merger:
    """Keeps the operands of one segment's merged products, and multiplies them at every `size`-th turn."""

    def __init__(
        self, segment: Segment, size: int, accumulators: Dict[PartialGradient, Accumulator], placement: Placement
    ) -> None:
        self._size, self._sums = size, {op: accumulators[partial] for op, partial in segment.merged.items()}
        self._operands = list(dict.fromkeys(tensor for op in segment.merged for tensor in row_operands(op)))
        self._stashes = [Stash(self._operands, device) for device in placement.of_stage(segment.key.stage)]

    def begin_run(self) -> List[tf.Operation]:
        return [stash.clear() for stash in self._stashes]

    def add(self, copier: Copier, at: MicroBatch, earlier: Sequence[tf.Operation]) -> tf.Tensor:
        """`earlier` are this turn's other additions, which must not race with these for an accumulator."""
        with tf.control_dependencies([self._stashes[at.copy].put(copier.values(self._operands)), *earlier]):
            is_due = tf.equal(at.turn % self._size, self._size - 1)
        return tf.cond(is_due, lambda: self._multiply(copier.child(), at), lambda: at.turn, name="merged")

    def _multiply(self, copier: Copier, at: MicroBatch) -> tf.Tensor:
        turns: List[List[tf.Tensor]] = []
        for _ in range(self._size):
            with tf.control_dependencies(turns[-1][:1] if turns else []):
                turns.append(self._stashes[at.copy].get())
        joined = dict(zip(self._operands, (tf.concat(list(pieces), 0) for pieces in zip(*turns))))
        last: Dict[Accumulator, List[tf.Operation]] = {}
        for op, accumulator in self._sums.items():
            product = copier.remake(op, [joined[t] if t in joined else _constant(t) for t in op.inputs]).outputs[0]
            with tf.control_dependencies(last.get(accumulator, [])):
                last[accumulator] = [accumulator.add([Term(product)], at)]
        with tf.control_dependencies([op for ops in last.values() for op in ops]):
            return tf.identity(at.turn)


def _constant(tensor: tf.Tensor) -> tf.Tensor:
    return tf.constant(tf.get_static_value(tensor), tensor.dtype)
