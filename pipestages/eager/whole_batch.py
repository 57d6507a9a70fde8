"""Rewrites a micro-batch's loss so that the step has the loss, and the gradient, of all its examples together.

The mean of the micro-batches' own losses is not that: one with few unmasked tokens would weigh as much as a full one.
Of a micro-batch with n of the step's N examples,

    a count, such as the batch size,          becomes that of the whole step;
    a sum of the data, such as a mask's,      becomes the step's total, from a short loop ahead of the pipeline;
    any other sum                             is multiplied by N / n.

Where the loss is linear in those last sums, its mean with the weights n / N is exactly the whole batch's. Where it is
not, as with Dice, no gradient is known before all micro-batches have reached the loss. Each is then made a replica, and
every reduction a sum across replicas.
"""

import functools
from typing import Callable, Dict, Optional, Sequence, Set

from pipestages import engine, tfcompat
from pipestages.eager.batches import Fields
from pipestages.eager.reductions import SHAPE_OPS, Count, Reductions, is_open
from pipestages.graph.effects import PURE, EffectFinder
from pipestages.graph.patterns import Pattern, Values
from pipestages.graph.walking import ancestors
from pipestages.tfcompat import tf

_LINEAR = {"Identity", "Cast", "Add", "AddV2", "AddN", "Sub", "Neg", "Sum", "Mean", "Pack", "ConcatV2", "Reshape"}
_LINEAR |= {"Squeeze", "ExpandDims", "StridedSlice", "CheckNumerics", "EnsureShape"}
_DIVISIONS = ("RealDiv", "Div", "DivNoNan")


class NeedsAllMicroBatches(Exception):
    """The loss is not linear in its sums. Build the pipeline again, with the micro-batches side by side."""


class WholeBatch:
    """
    Args:
        elements: the fields of the traced micro-batch.
    """

    def __init__(self, trace: engine.Trace, found: Reductions, fields: Fields, elements: Sequence[tf.Tensor]) -> None:
        self._trace, self._found, self._fields, self._elements = trace, found, fields, elements
        self._finder = EffectFinder(trace.context.graph)

    def one_after_another(self) -> None:
        """Raises `NeedsAllMicroBatches`."""
        found = self._found
        sized = [op.inputs[0] for op in found.totals if op.type == "Mean"]
        sized += [shape.op.inputs[shape.value_index] for count in found.counts.values() for shape in count.axes]
        if found.has_own_size(sized):
            raise NeedsAllMicroBatches
        known = {op: self._ahead(op) for op in found.totals}
        if not self._is_linear({op for op in known if known[op] is None}):
            raise NeedsAllMicroBatches
        for op, total in known.items():
            if total is not None:
                self._replace(op, functools.partial(_instead, total))
            elif op.type != "Mean":
                self._replace(op, lambda own: own * tf.cast(1 / self._share(), own.dtype))
        for cast, count in found.counts.items():
            self._replace(cast, functools.partial(self._of_step, count))

    def side_by_side(self) -> None:
        for op in self._found.totals:
            self._replace(op, _mean_of_all if op.type == "Mean" else engine.cross_replica_sum)
        for cast, count in self._found.counts.items():
            self._replace(cast, functools.partial(self._agreed, count))

    def _of_step(self, count: Count, own: tf.Tensor) -> tf.Tensor:
        return self._recounted(count, self._scaled)[own]

    def _agreed(self, count: Count, own: tf.Tensor) -> tf.Tensor:
        """Replicas whose sequences differ in length would each count the step's tokens as if all had theirs."""
        value = tf.cast(self._recounted(count, engine.cross_replica_sum)[own], tf.float64)
        return tf.cast(engine.cross_replica_sum(value * self._share()), own.dtype)

    def _size(self) -> tf.Tensor:
        return tf.shape(self._elements[0], out_type=tf.int64)[0]

    def _share(self) -> tf.Tensor:
        return self._size() / tf.cast(self._fields.examples, tf.int64)

    def _scaled(self, size: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(size, tf.int64) * tf.cast(self._fields.examples, tf.int64) // self._size(), size.dtype)

    def _recounted(self, count: Count, whole: Callable[[tf.Tensor], tf.Tensor]) -> Values:
        """A copy of the arithmetic, since the original may also give a reshape its shape."""
        values = {}
        for shape, axis in count.axes.items():
            if shape.op.type == "Size":
                values[shape] = whole(shape)
            else:
                values[shape] = tf.concat([shape[:axis], whole(shape[axis])[None], shape[axis + 1 :]], 0)
        Pattern(count.ops).play(values)
        return values

    def _ahead(self, op: tf.Operation) -> Optional[tf.Tensor]:
        """The step's value of a sum or a mean, if the data alone gives it."""
        origins, sources = self._trace.origins, {tensor.op for tensor in self._elements}

        def is_computed(one: tf.Operation) -> bool:
            is_settled = one.type in SHAPE_OPS and not any(map(is_open, one.inputs))
            return one in origins and one not in sources and not is_settled

        ops, (result,) = ancestors([op], is_computed), op.outputs
        others = {*self._found.totals, *self._found.counts} - {op}
        if not others.isdisjoint(ops) or any(self._finder.of(one) != PURE for one in ops):
            return None
        pattern = Pattern(ops)
        shapes = {t: _static_value(t) for t in pattern.arguments if t.op.type in SHAPE_OPS}
        _, each = pattern.repeated(
            self._fields.count, lambda turn: {**shapes, **dict(zip(self._elements, self._fields.at(turn)))}, [result]
        )
        if op.type != "Mean":
            return tf.reduce_sum(each, 0)
        return tf.tensordot(tf.cast(self._fields.sizes / self._fields.examples, each.dtype), each, 1)

    def _is_linear(self, sums: Set[tf.Operation]) -> bool:
        carriers = set(sums)
        for op in sorted(self._found.ops, key=tfcompat.op_id):
            carries = [tensor.op in carriers for tensor in op.inputs]
            scales = (op.type == "Mul" and not all(carries)) or (op.type in _DIVISIONS and not carries[1])
            if any(carries) or op in sums:
                if op in self._found.open or not op.outputs[0].dtype.is_floating:
                    return False
                if any(carries) and not (op.type in _LINEAR or scales):
                    return False
                carriers.add(op)
        return True

    def _replace(self, op: tf.Operation, make: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """In the loss and in what tracks it, but not in the model."""
        (old,), found = op.outputs, self._found
        users = [user for user in old.consumers() if user in found.ops or user in found.head]
        with self._trace.in_stage(self._trace.origins[op].stage):
            new = make(old)
        new.set_shape(old.shape)
        tfcompat.redirect(old, new, users)


def _instead(total: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    return total


def _mean_of_all(mean: tf.Tensor) -> tf.Tensor:
    size = tf.cast(tf.size(mean.op.inputs[0]), tf.float64)
    share = tf.cast(size / engine.cross_replica_sum(size), mean.dtype)
    return engine.cross_replica_sum(tf.where_v2(size > 0, mean, tf.zeros_like(mean)) * share)


def _static_value(tensor: tf.Tensor) -> tf.Tensor:
    shape = tensor.op.inputs[tensor.value_index].shape
    value: Dict[str, object] = {"Size": shape.num_elements(), "Rank": shape.rank}
    return tf.constant(value.get(tensor.op.type, shape.as_list()), tensor.dtype)
