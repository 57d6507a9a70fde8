"""Sums over a step's micro-batches, kept in place on the device that makes the terms."""

from dataclasses import dataclass
from typing import Dict, List, Optional, Sequence

from pipestages.core.options import ReductionMethod
from pipestages.engine.buffers.micro_batch import MicroBatch
from pipestages.engine.devices.placement import Placement
from pipestages.engine.trace.gradients import Term
from pipestages.graph.device_names import host_of
from pipestages.graph.storage import RawVariable
from pipestages.graph.types import Integer, Shaped
from pipestages.tfcompat import tf

_LARGE = 1 << 16  # elements


@dataclass(frozen=True)
class Reduction:
    """How to combine `count` micro-batches.

    Attributes:
        pooled: replicas share the sum, and the result is their mean.
        merged: how many micro-batches may share one product for a weight's gradient.
    """

    method: ReductionMethod
    count: Integer
    placement: Placement
    pooled: bool = False
    merged: int = 1

    @property
    def local_ranks(self) -> int:
        """How many sums each copy keeps."""
        return 1 if self.pooled else self.placement.fold

    @property
    def pool(self) -> int:
        """How many replicas add to each sum."""
        return self.placement.fold // self.local_ranks


class Accumulator:
    """One sum for each local rank of each copy of the pipeline."""

    def __init__(self, like: Shaped, stage: int, reduction: Reduction) -> None:
        self._reduction, self._dtype = reduction, like.dtype
        self._shape = ([reduction.local_ranks] if reduction.local_ranks > 1 else []) + like.shape.as_list()
        devices = reduction.placement.of_stage(stage)
        self._sums = [RawVariable("accumulator", like.dtype, self._shape, device) for device in devices]
        # Dividing the total once saves a pass per micro-batch, but a 16-bit sum could overflow before that.
        self._divides_terms = reduction.method is ReductionMethod.MEAN and like.dtype.size < 4

    @property
    def dtype(self) -> tf.DType:
        return self._dtype

    def reset(self) -> List[tf.Operation]:
        resets = []
        for total in self._sums:
            with tf.device(total.device):
                resets.append(total.assign(_zeros(self._shape, self._dtype, total.device)))
        return resets

    def add(self, terms: Sequence[Term], at: MicroBatch, weight: Optional[tf.Tensor] = None) -> tf.Operation:
        """Add one micro-batch's terms, which are all dense or all sparse."""
        reduction, total = self._reduction, self._sums[at.copy]
        values = [tf.cast(term.values, self._dtype) for term in terms]
        is_sparse = terms[0].rows is not None
        value = tf.concat(values, 0) if is_sparse and len(terms) > 1 else sum(values[1:], values[0])
        rows = tf.concat([tf.cast(term.rows, tf.int64) for term in terms], 0) if is_sparse else None
        if weight is not None:  # a micro-batch with no weight often has the loss 0 / 0
            value = tf.math.multiply_no_nan(value, tf.cast(weight, self._dtype))
        waits = []
        if reduction.method is ReductionMethod.RUNNING_MEAN:
            seen = tf.cast(at.turn if reduction.pooled else at.micro_batch, _factor_dtype(self._dtype))
            waits = [self._scale(total, at.local_rank, tf.cast(seen / (seen + 1), self._dtype))]
            value *= tf.cast(1 / (seen + 1), self._dtype)
        elif self._divides_terms:
            value *= tf.cast(1 / tf.cast(reduction.count * reduction.pool, tf.float32), self._dtype)
        with tf.control_dependencies(waits):
            return self._add(total, at.local_rank, value, rows)

    def total(self, copy: int, local_rank: Integer = 0) -> tf.Tensor:
        """One replica's result; or, if pooled, the mean of the results of one copy's replicas."""
        reduction = self._reduction
        with tf.device(self._sums[copy].device):
            total = self._sums[copy].read()
            total = tf.gather(total, local_rank) if reduction.local_ranks > 1 else total
            if reduction.method is ReductionMethod.RUNNING_MEAN or self._divides_terms:
                return total
            return _divided(
                total, reduction.pool * (reduction.count if reduction.method is ReductionMethod.MEAN else 1)
            )

    def pooled_total(self) -> tf.Tensor:
        """The mean of all replicas' results."""
        totals = [self.total(copy) for copy in range(len(self._sums))]
        return _divided(sum(totals[1:], totals[0]), len(totals))

    def _scale(self, total: RawVariable, local_rank: Integer, factor: tf.Tensor) -> tf.Operation:
        if self._reduction.local_ranks == 1:
            return total.assign(total.read() * factor)
        return tf.raw_ops.ResourceScatterMul(resource=total.handle, indices=[local_rank], updates=factor)

    def _add(
        self, total: RawVariable, local_rank: Integer, value: tf.Tensor, rows: Optional[tf.Tensor]
    ) -> tf.Operation:
        columns = [] if rows is None else [rows]
        if self._reduction.local_ranks > 1:
            columns.insert(0, tf.fill([1] if rows is None else tf.shape(rows), tf.cast(local_rank, tf.int64)))
            value = value[None] if rows is None else value
        if not columns:
            return tf.raw_ops.AssignAddVariableOp(resource=total.handle, value=value)
        # Unlike ResourceScatterAdd, this adds repeated rows in a fixed order however many threads there are.
        return tf.raw_ops.ResourceScatterNdAdd(ref=total.handle, indices=tf.stack(columns, 1), updates=value)


class RowAccumulator(Accumulator):
    """Strings together the values or the rows of a sparse gradient, which an optimizer then gets without a sum.

    It is for the reduction SUM, with replicas that share it.
    """

    def __init__(self, like: Shaped, field: str, stage: int, reduction: Reduction) -> None:
        assert reduction.method is ReductionMethod.SUM and reduction.local_ranks == 1
        super().__init__(like, stage, reduction)
        self._field, self._shape = field, [0] + self._shape[1:]

    def add(self, terms: Sequence[Term], at: MicroBatch, weight: Optional[tf.Tensor] = None) -> tf.Operation:
        total, parts = self._sums[at.copy], [tf.cast(getattr(term, self._field), self._dtype) for term in terms]
        return total.assign(tf.concat([total.read(), *parts], 0))

    def total(self, copy: int, local_rank: Integer = 0) -> tf.Tensor:
        """One copy's part of the mean of all replicas' results."""
        with tf.device(self._sums[copy].device):
            total = self._sums[copy].read()
            return total if self._field == "rows" else _divided(total, self._reduction.placement.replicas)


def summed(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """A device may hold several parts of a tied weight's gradient, and sends only their sum."""
    sums: Dict[str, tf.Tensor] = {}
    for part in parts:
        with tf.device(part.device):
            sums[part.device] = sums[part.device] + part if part.device in sums else part
    first, *others = sums.values()
    return sum(others, first)


def _zeros(shape: Sequence[int], dtype: tf.DType, device: str) -> tf.Tensor:
    """TensorFlow would work out all constant zeros ahead, copy them and drop them again, at twice the weights' size."""
    if (tf.TensorShape(shape).num_elements() or 0) < _LARGE:
        return tf.zeros(shape, dtype)
    with tf.device(host_of(device)):
        hidden = tf.raw_ops.GuaranteeConst(input=shape)  # it counts as stateful
    return tf.fill(hidden, tf.zeros([], dtype))


def _factor_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float64 if dtype == tf.float64 else tf.float32


def _divided(total: tf.Tensor, divisor: Integer) -> tf.Tensor:
    return total if isinstance(divisor, int) and divisor == 1 else total / tf.cast(divisor, total.dtype)
