"""The methods that a model gains in a strategy's scope. Each gets the model's `Extension` in place of the model."""

from typing import Any, Callable, Dict, List, Optional, Sequence

from ipu_compat.tf2.keras import assignments
from ipu_compat.tf2.keras.extension import Accumulation, Extension
from ipu_compat.vendor.pipelines.arguments import PipelineSchedule
from pipestages.base.notices import report_once
from pipestages.base.values import whole_number
from pipestages.core.options import ReductionMethod
from pipestages.eager.options import COUNT
from pipestages.errors import suggest

_HINTS = ["offload_weight_update_variables", "replicated_optimizer_state_sharding"]
_PIPELINE_KEYWORDS = """
    gradient_accumulation_dtype pipeline_schedule recomputation_mode forward_propagation_stages_poplar_options
    backward_propagation_stages_poplar_options weight_update_poplar_options offload_activations offload_weights
    offload_gradient_accumulation_buffers replicated_weight_sharding continuous_weight_updates name
"""


def set_pipelining_options(
    extension: Extension,
    gradient_accumulation_steps_per_replica: Optional[int] = None,
    device_mapping: Optional[Sequence[int]] = None,
    accumulate_outfeed: Optional[bool] = None,
    gradient_accumulation_reduction_method: Any = None,
    *,
    experimental_normalize_gradients: Optional[bool] = None,
    accumulate_outfeed_dtype: Any = None,
    **keywords: Any,
) -> None:
    """Set the options of a model that has stages. What is left out keeps its value."""
    _require_known("set_pipelining_options", keywords, _PIPELINE_KEYWORDS.split() + _HINTS)
    if device_mapping is not None:
        if not isinstance(device_mapping, (list, tuple)) or not device_mapping:
            raise ValueError(f"Expected `device_mapping` to be a list of integers, not {device_mapping!r}.")
        keywords["device_mapping"] = [whole_number("An entry of device_mapping", ipu, 0) for ipu in device_mapping]
    schedule = keywords.pop("pipeline_schedule", None)
    if schedule is not None:
        if not isinstance(schedule, PipelineSchedule):
            raise TypeError(
                f"pipeline_schedule must be a member of the PipelineSchedule enumeration, not {schedule!r}."
            )
        keywords["pipeline_schedule"] = schedule.name
    mean_over = _mean_over(gradient_accumulation_reduction_method, experimental_normalize_gradients)
    extension.pipelining = _updated(extension.pipelining, gradient_accumulation_steps_per_replica, mean_over, keywords)


def set_gradient_accumulation_options(
    extension: Extension,
    gradient_accumulation_steps_per_replica: Optional[int] = None,
    gradient_accumulation_reduction_method: Any = None,
    use_v2_gradient_accumulation_optimizer: bool = False,
    *,
    experimental_normalize_gradients: Optional[bool] = None,
    **keywords: Any,
) -> None:
    """Set the options of a model without stages. What is left out keeps its value."""
    _require_known("set_gradient_accumulation_options", keywords, ["dtype", *_HINTS])
    keywords = {"gradient_accumulation_dtype" if name == "dtype" else name: value for name, value in keywords.items()}
    mean_over = _mean_over(gradient_accumulation_reduction_method, experimental_normalize_gradients)
    extension.accumulation = _updated(
        extension.accumulation, gradient_accumulation_steps_per_replica, mean_over, keywords
    )


def get_pipeline_stage_assignment(extension: Extension) -> List[Any]:
    """A new entry for each call of a layer or a nested model."""
    calls = extension.calls()
    return assignments.entries(calls, extension.stages_of(calls))


def set_pipeline_stage_assignment(extension: Extension, pipeline_stage_assignment: Sequence[Any]) -> None:
    """Take the entries with their stages filled in, or a number for each."""
    stages = assignments.from_entries(extension.calls(), pipeline_stage_assignment)
    assignments.division(extension.calls(), stages)
    extension.stages = stages


def reset_pipeline_stage_assignment(extension: Extension) -> None:
    """Leave the model without stages."""
    extension.stages = [None] * len(extension.calls())


def print_pipeline_stage_assignment_summary(
    extension: Extension, line_length: Optional[int] = None, print_fn: Optional[Callable[[str], Any]] = None
) -> None:
    """Print a row for each call of a layer. A column is widened where `line_length` would cut its text."""
    calls = extension.calls()
    head, *rows = assignments.summary(calls, extension.stages_of(calls))
    widths = [max((line_length or 0) // 3, *(len(text) + 2 for text in column)) for column in zip(head, *rows)]
    lines = ["".join(text.ljust(width) for text, width in zip(row, widths)).rstrip() for row in (head, *rows)]
    for line in (f'Model: "{extension.name}"', lines[0], "=" * sum(widths), *lines[1:]):
        (print_fn or print)(line)


def _without_effect(name: str) -> Callable[..., None]:
    def method(extension: Extension, *args: Any, **kwargs: Any) -> None:
        report_once(f"{name} has no effect here.")

    return method


set_infeed_queue_options = _without_effect("set_infeed_queue_options")
set_outfeed_queue_options = _without_effect("set_outfeed_queue_options")
set_asynchronous_callbacks = _without_effect("set_asynchronous_callbacks")
set_replication_options = _without_effect("set_replication_options")


def _require_known(method: str, keywords: Dict[str, Any], known: Sequence[str]) -> None:
    for name in sorted(set(keywords) - set(known)):
        raise ValueError(f"{method} cannot set {name!r} for a Keras model.{suggest(name, [COUNT, *known])}")


def _mean_over(method: Any, normalizes: Optional[bool]) -> Optional[str]:
    if normalizes or method is None:
        return None if normalizes is None else "all" if normalizes else ""
    return "" if ReductionMethod.parse(method) is ReductionMethod.SUM else "micro_batches"


def _updated(old: Accumulation, count: Any, mean_over: Optional[str], keywords: Dict[str, Any]) -> Accumulation:
    return Accumulation(
        old.count if count is None else whole_number(COUNT, count, 1),
        old.mean_over if mean_over is None else mean_over,
        {**old.keywords, **keywords},
    )
