"""Takes the weight gradients of several micro-batches as one larger product.

A weight's gradient sums over the rows of a micro-batch, so the rows of several can be joined first. That copies the
operands once, and saves writing and accumulating a whole gradient for each micro-batch.
"""

from typing import Dict, List, Sequence

from pipestages.engine.accumulators import Accumulator, Reduction
from pipestages.engine.copier import Copier
from pipestages.engine.dataflow import Dataflow
from pipestages.engine.gradients import Term
from pipestages.engine.placement import Placement
from pipestages.engine.position import Position
from pipestages.engine.segments import Program, Segment, Share
from pipestages.engine.storage import Stash
from pipestages.notices import report_once
from pipestages.tfcompat import tf

# For each kind of op: the inputs that have the rows, and how many times the gradient's size they may be. A convolution
# also rearranges its whole filter at each call, so it gains from larger operands than a matrix product does.
_PRODUCTS = {"MatMul": ((0, 1), 1), "Conv2DBackpropFilter": ((0, 2), 4)}


def set_products_aside(flow: Dataflow, program: Program, reduction: Reduction) -> None:
    """Move the products that gain from merging out of their segments' ops, and into `merged`."""
    if flow.trace.loss_weight is not None or reduction.lanes > 1:
        cause = "replicas that share a device keep separate sums" if reduction.lanes > 1 else "there is a loss_weight"
        return report_once(f"merge_weight_gradients has no effect here: {cause}.")
    needed = {need for op in flow.ops for need in flow.needs(op)}
    results = [tensor.op for segment in program.segments.values() for tensor in segment.results()]
    for segment in program.segments.values():
        for share in segment.shares:
            for op in (term.values.op for term in share.terms if term.rows is None):
                if _gains(op) and op not in needed and results.count(op) == 1 and op in segment.ops:
                    segment.merged[op] = share
        segment.ops = [op for op in segment.ops if op not in segment.merged]
    if not any(segment.merged for segment in program.segments.values()):
        report_once(
            "merge_weight_gradients has no effect here: no weight is large beside its micro-batch, with a gradient "
            "that is a float32 or float64 product of fixed shape."
        )


def _gains(op: tf.Operation) -> bool:
    if op.type not in _PRODUCTS or op.outputs[0].dtype not in (tf.float32, tf.float64):
        return False
    if op.type == "MatMul" and (not op.get_attr("transpose_a") or op.get_attr("transpose_b")):
        return False
    if op.type != "MatMul" and tf.get_static_value(op.inputs[1]) is None:
        return False
    sizes = [tensor.shape.num_elements() for tensor in (op.outputs[0], *_operands(op))]
    return None not in sizes and sum(sizes[1:]) <= _PRODUCTS[op.type][1] * sizes[0]


def _operands(op: tf.Operation) -> List[tf.Tensor]:
    return [op.inputs[index] for index in _PRODUCTS[op.type][0]]


class Merger:
    """Keeps the operands of one segment's merged products, and multiplies them at every `size`-th turn."""

    def __init__(
        self, segment: Segment, size: int, accumulators: Dict[Share, Accumulator], placement: Placement
    ) -> None:
        self._size, self._sums = size, {op: accumulators[share] for op, share in segment.merged.items()}
        self._operands = list(dict.fromkeys(tensor for op in segment.merged for tensor in _operands(op)))
        self._stashes = [Stash(self._operands, device) for device in placement.of_stage(segment.key.stage)]

    def begin_run(self) -> List[tf.Operation]:
        return [stash.clear() for stash in self._stashes]

    def add(self, copier: Copier, at: Position, earlier: Sequence[tf.Operation]) -> tf.Tensor:
        """`earlier` are this turn's other additions, which must not race with these for an accumulator."""
        with tf.control_dependencies([self._stashes[at.copy].put(copier.values(self._operands)), *earlier]):
            is_due = tf.equal(at.turn % self._size, self._size - 1)
        return tf.cond(is_due, lambda: self._multiply(copier.child(), at), lambda: at.turn, name="merged")

    def _multiply(self, copier: Copier, at: Position) -> tf.Tensor:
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
