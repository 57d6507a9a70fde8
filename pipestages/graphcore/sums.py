"""`accumulate_outfeed` of integers. The vendor's accumulators take only floats, and float32 counts exactly to 2^24.

So the last stage returns each integer as its hexadecimal digits, on a new last axis. The IPU sums the digits as floats,
and the host joins the sums again.
"""

import dataclasses
from typing import Any, List, Sequence

from pipestages.core.plain import as_list
from pipestages.core.spec import PipelineSpec, StageFunction
from pipestages.graphcore import sdk
from pipestages.tfcompat import nest, tf

_BASE = 16
_MOST_TERMS = 2**24 // _BASE


def sums_on_device(spec: PipelineSpec) -> bool:
    """Whether the vendor accumulates the outfeed. Otherwise the host does, if it is accumulated at all."""
    if not (spec.outputs.accumulate and sdk.takes("pipeline", "accumulate_outfeed")):
        return False
    if isinstance(spec.count, int) and spec.count * spec.batch_serialization_iterations > _MOST_TERMS:
        return False
    choice = spec.outputs.accumulation_dtype
    try:
        return choice is None or tf.as_dtype(choice) == tf.float32
    except TypeError:  # a function, which may choose a dtype that the vendor lacks
        return False


def with_summable_outputs(spec: PipelineSpec) -> PipelineSpec:
    """`spec` with a last stage that returns only floats. The optimizer and the outfeed's reader see no change."""
    if spec.outputs.loss_only or not sums_on_device(spec):
        return spec
    digits, last, training = _Digits(spec), spec.stages[-1], spec.training
    last = dataclasses.replace(last, functions=tuple(map(digits.splitting, last.functions)))
    if training and training.optimizer_function:
        training = dataclasses.replace(training, optimizer_function=digits.joining(training.optimizer_function))
    spec.outputs.queue.native.finish_with(digits.totals)
    return dataclasses.replace(spec, stages=(*spec.stages[:-1], last), training=training)


class _Digits:
    """Splits the integers among the last stage's outputs, and remembers each output's dtype to join them again."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._hidden = {index for index, is_hidden in enumerate(spec.outputs.mask) if is_hidden}
        self._as_floats = spec.outputs.accumulation_dtype is not None
        self._dtypes: List[Any] = []

    def splitting(self, function: StageFunction) -> StageFunction:
        def stage(*arguments: Any, **keywords: Any) -> List[Any]:
            outputs = nest.map_structure(tf.convert_to_tensor, as_list(function(*arguments, **keywords)))
            for output in outputs:
                dtypes = nest.map_structure(lambda tensor: tensor.dtype, output)
                if tf.bool in nest.flatten(dtypes) and not (self._as_floats or len(self._dtypes) in self._hidden):
                    raise TypeError(f"accumulate_outfeed can only sum numbers. Cast or hide {output}.")
                self._dtypes.append(dtypes)
            return nest.map_structure(_split, outputs)

        return stage

    def joining(self, function: StageFunction) -> StageFunction:
        def original(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
            return tf.cast(_joined(value, _wide(dtype)), dtype) if _has_digits(dtype) else value

        return lambda *outputs: function(*nest.map_structure(original, list(outputs), self._dtypes))

    def totals(self, entries: Sequence[Any]) -> List[Any]:
        def total(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
            if not _has_digits(dtype):
                return value
            return tf.cast(_joined(value, _wide(dtype), tf.int64), tf.float32 if self._as_floats else dtype)

        absent = self._hidden if sdk.takes("pipeline", "outfeed_mask") else ()  # or the host hides them after this
        dtypes = [dtype for index, dtype in enumerate(self._dtypes) if index not in absent]
        return nest.map_structure(total, list(entries), dtypes)


def _has_digits(dtype: tf.DType) -> bool:
    return dtype.is_integer or dtype.is_bool


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.int32 if dtype == tf.int32 or dtype.size < tf.int32.size else tf.int64


def _place_values(dtype: tf.DType) -> List[int]:
    return [_BASE**place for place in range(2 * dtype.size)]


def _split(value: tf.Tensor) -> tf.Tensor:
    if not _has_digits(value.dtype):
        return value
    dtype = _wide(value.dtype)
    shifted = tf.cast(value, dtype)[..., None] // tf.constant(_place_values(dtype), dtype)
    digits = [shifted[..., :-1] % _BASE, shifted[..., -1:]]  # the highest keeps the sign
    return tf.cast(tf.concat(digits, -1), tf.float32)


def _joined(digits: tf.Tensor, source: tf.DType, dtype: Any = None) -> tf.Tensor:
    """The number of these digits, or of their sums, which were split from `source`. `dtype` may be a wider one."""
    dtype = dtype or source
    return tf.reduce_sum(tf.cast(digits, dtype) * tf.constant(_place_values(source), dtype), -1)
