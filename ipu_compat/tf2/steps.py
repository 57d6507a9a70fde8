"""The vendor's meaning of a weight update, in the terms of the doors."""

from typing import Any, Iterable, List, Optional, Tuple

from ipu_compat.emulation import system
from pipestages.core.backends import ENGINE
from pipestages.eager.options import COUNT, Options
from pipestages.tfcompat import tf


def door_options(count: Optional[int], replicas: int, **keywords: Any) -> Options:
    """Gradients are added up over micro-batches and replicas. For a mean, scale the loss."""
    schedule = keywords.get("pipeline_schedule")
    keywords.update(pipeline_schedule=getattr(schedule, "name", schedule), recompute=bool(system.summary().recompute))
    return Options({COUNT: count, "replicas": replicas, "reduction_method": "sum", "backend": ENGINE, **keywords})


def dense(pairs: Iterable[Tuple[Any, Any]]) -> List[Tuple[Any, Any]]:
    """An IPU accumulates in dense buffers. So momentum also moves the rows of a table that a step has not used."""
    return [(None if gradient is None else tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]


def accumulator_dtype(choice: Any, value: Any) -> tf.DType:
    """`choice` is a dtype, a function of the variable or tensor, or None for that one's own."""
    dtype = choice(value) if callable(choice) and not isinstance(choice, type) else choice
    return value.dtype if dtype is None else tf.as_dtype(dtype)
