"""The IPU's limits on what feeds carry and on what stages return."""

from typing import Any, Iterable, Iterator, Mapping

from pipestages.core.spec import PipelineSpec
from pipestages.portability.finding import Finding
from pipestages.tfcompat import nest, tf

_FEED_DTYPES = (tf.float32, tf.float16, tf.int32, tf.int8, tf.uint8, tf.bool)
_NO_TENSORS = (tf.Operation, tf.SparseTensor, tf.RaggedTensor, tf.TensorArray, type(None))


def feed_findings(feed: str, values: Iterable[tf.Tensor]) -> Iterator[Finding]:
    """The faults in one entry of the queue that messages call `feed`. `values` are its tensors, or their specs."""
    for index, value in enumerate(values):
        place = f"Tensor {index} of {feed}"
        if value.dtype.base_dtype not in _FEED_DTYPES:
            names = ", ".join(dtype.name for dtype in _FEED_DTYPES)
            yield Finding("feed_dtype", f"{place} is {value.dtype.name}, but IPU feeds carry only {names}. Cast it.")
        if not value.shape.is_fully_defined():
            yield Finding(
                "dynamic_shape",
                f"{place} has the shape {value.shape}, which is not fully defined, as IPUs need it to be. Batch with "
                "drop_remainder=True, pad, or use tf.ensure_shape.",
            )
        elif not value.shape.num_elements():
            yield Finding("feed_shape", f"{place} has the shape {value.shape}, but an IPU feed cannot be empty.")


def output_findings(spec: PipelineSpec, title: str, is_last: bool, outputs: Any) -> Iterator[Finding]:
    """The faults in what one stage function returned."""
    fault = _fault_of_last(spec, outputs) if is_last else _fault_of_inner(outputs)
    if fault:
        yield Finding("stage_output", f"On IPUs, {title} cannot return {fault}.")


def write_finding(title: str, variables: str) -> Finding:
    return Finding(
        "variable_write",
        f"{title[0].upper()}{title[1:]} writes to {variables}. On IPUs only apply_gradients may write, and "
        "UPDATE_OPS never run. Use a norm without moving statistics, or report the new values as custom gradients "
        "for the optimizer to apply, as the bundled ResNet does.",
    )


def _fault_of_inner(outputs: Any) -> str:
    values = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    for value in values:
        if isinstance(value, (Mapping, list, tuple, *_NO_TENSORS)):
            where = "" if value is outputs else " among its outputs"
            return f"{_described(value)}{where}. Between stages, pass a flat tuple of tensors"
    return ""


def _fault_of_last(spec: PipelineSpec, outputs: Any) -> str:
    has_queue = spec.outputs.queue is not None
    if not spec.training and outputs is None:
        return "None if there is an outfeed_queue. Leave the queue out" if has_queue else ""
    if not spec.training and isinstance(outputs, tf.Operation):
        is_legal = has_queue and not spec.outputs.accumulate
        return "" if is_legal else "an operation unless there is an outfeed_queue, without accumulate_outfeed"
    values = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    if spec.outputs.accumulate and not spec.outputs.loss_only and any(isinstance(v, Mapping) for v in values):
        return "a dict with accumulate_outfeed. Return a tuple"
    odd = [value for value in nest.flatten(outputs) if isinstance(value, _NO_TENSORS)]
    return f"{_described(odd[0])} among its outputs. Return dense tensors" if odd else ""


def _described(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
