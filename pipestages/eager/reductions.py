"""Finds where a loss reduces over the examples of its micro-batch: its sums, means and counts.

A micro-batch is traced with its number of examples left open. So a tensor whose shape is open still has a value for
each example, and an op that makes one of fixed shape from it has reduced over them.
"""

from typing import Collection, Dict, List, NamedTuple, NoReturn, Sequence, Set

import numpy as np

from pipestages.errors import UserError
from pipestages.graph.walking import ancestors
from pipestages.tfcompat import tf

SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
_SUMS = ("Sum", "L2Loss", "MatMul", "UnsortedSegmentSum")
_PAIRING = {"MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum", "Add", "AddV2", "Sub", "Mul", "SquaredDifference"}
_PAIRING |= {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"}
_BY_ELEMENT = (_PAIRING - {"MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum"}) | {"Cast", "FloorDiv", "FloorMod"}
_BY_ELEMENT |= {"ExpandDims", "Identity", "Reshape", "Select", "SelectV2", "StridedSlice"}
_ALONG_LAST_AXIS = ("Softmax", "LogSoftmax", "TopKV2")
_SELECTING = ("Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition")


class Count(NamedTuple):
    """Integer arithmetic on shapes whose result the loss uses as a number.

    Attributes:
        ops: from the shapes to the cast.
        axes: for each shape or size that it takes, the axis along which the examples lie.
    """

    ops: List[tf.Operation]
    axes: Dict[tf.Tensor, int]


class Reductions:
    """Make it while the shapes are still open.

    Args:
        varying: the ops that depend on the micro-batch.
        head: the ops that came after the model. In the model, only what leads to a loss of its own is looked at, so
            batch norm stays as it is.

    Attributes:
        ops: those between the reductions, or the model, and the loss.
        open: those of them that give a value for each example.
        totals: the sums and means.
        counts: by their casts.
    """

    def __init__(self, loss: tf.Tensor, varying: Set[tf.Operation], head: Collection[tf.Operation]) -> None:
        self._varying, self.head = varying, head
        self.ops: Set[tf.Operation] = set()
        self.open: Set[tf.Operation] = set()
        self.totals: List[tf.Operation] = []
        self.counts: Dict[tf.Operation, Count] = {}
        pending, seen = [loss], set()
        while pending:
            tensor = pending.pop()
            op = tensor.op
            if tensor in seen or op not in varying or op.type in SHAPE_OPS or (is_open(tensor) and op not in head):
                continue
            seen.add(tensor)
            self._examine(tensor)
            self.ops.add(op)
            pending += op.inputs

    def has_own_size(self, tensors: Sequence[tf.Tensor]) -> bool:
        """Whether one's size depends on the values in the micro-batch, as after `tf.boolean_mask`."""
        behind = ancestors([tensor.op for tensor in tensors], lambda op: op in self._varying)
        return any(op.type in _SELECTING for op in behind)

    def _examine(self, tensor: tf.Tensor) -> None:
        op = tensor.op
        if is_open(tensor):
            self.open.add(op)
            if _mixes_examples(op):
                _refuse(op, "compares or orders the examples of a batch")
        elif self._reduces(op):
            if op.type in _SUMS or op.type == "Mean":
                self.totals.append(op)
            elif tensor.dtype.is_floating:  # the others steer shapes and loops
                _refuse(op, "reduces over the examples of a batch, but is no sum or mean")
        elif op.type == "Cast" and op.inputs[0].dtype.is_integer and tensor.dtype.is_floating:
            self._examine_count(op)

    def _examine_count(self, cast: tf.Operation) -> None:
        ops = ancestors([cast], lambda op: op in self._varying and not self._reduces(op))
        taken = {tensor for op in ops for tensor in op.inputs if tensor.op in self._varying and tensor.op not in ops}
        axes = {}
        for tensor in taken:
            if tensor.op.type in ("Shape", "ShapeN", "Size"):
                shape = tensor.op.inputs[tensor.value_index].shape
                axes.update(
                    {tensor: shape.as_list().index(None) if shape.rank else 0} if not shape.is_fully_defined() else {}
                )
            elif tensor.op.type not in (*_SUMS, "Rank"):
                _refuse(tensor.op, "reduces over the examples of a batch, but is no sum or mean")
        if axes:
            self.counts[cast] = Count(ops, axes)

    def _reduces(self, op: tf.Operation) -> bool:
        return any(is_open(tensor) and tensor.op in self._varying for tensor in op.inputs)


def is_open(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.variant or not tensor.shape.is_fully_defined()


def _open_axes(tensor: tf.Tensor) -> int:
    return tensor.shape.as_list().count(None) if tensor.shape.rank is not None else 32


def _mixes_examples(op: tf.Operation) -> bool:
    if op.type in _PAIRING:
        return _open_axes(op.outputs[0]) > max(1, *map(_open_axes, op.inputs))
    if op.type == "Range":
        return _is_batch_size(op.inputs[1]) and _becomes_a_value(op.outputs[0])
    if op.type == "Cumsum":
        return bool(tf.get_static_value(op.inputs[1]) == 0)
    return op.type in _ALONG_LAST_AXIS and op.inputs[0].shape.rank == 1


def _is_batch_size(tensor: tf.Tensor) -> bool:
    op = tensor.op
    if op.type in _BY_ELEMENT - {"StridedSlice"}:
        return any(map(_is_batch_size, op.inputs))
    is_first = op.type == "StridedSlice" and np.array_equal(tf.get_static_value(op.inputs[1]), [0])
    return is_first and op.inputs[0].op.type == "Shape"


def _becomes_a_value(places: tf.Tensor) -> bool:
    """Whether the examples' places in their micro-batch are used as numbers, and not just to index it."""
    users = [user for user in places.consumers() if user.type in _BY_ELEMENT]
    return places.dtype.is_floating or any(_becomes_a_value(user.outputs[0]) for user in users)


def _refuse(op: tf.Operation, what: str) -> NoReturn:
    is_hidden = op.type.endswith(("If", "While", "Call", "PyFunc"))
    advice = "Write it without that tf.function, conditional or loop; or to" if is_hidden else "To"
    raise UserError(
        f"The loss of the whole batch cannot be put together from its micro-batches: {op.name} ({op.type}) {what}. "
        f"{advice} take each micro-batch as a batch of its own and add their gradients, set reduction_method='sum'."
    )
