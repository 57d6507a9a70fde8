"""What `set_pipelining_options` was given."""

import inspect
from typing import Any, Dict, Mapping, Optional

from pipestages.base.values import whole_number
from pipestages.core.backends import choose_backend
from pipestages.core.options import ReductionMethod
from pipestages.core.pipeline import pipeline
from pipestages.errors import UserError, suggest
from pipestages.schedule import Schedule

COUNT = "gradient_accumulation_steps_per_replica"
_COUNT_NAMES = (COUNT, "gradient_accumulation_count", "pipeline_depth")
_INFERENCE_COUNT = 8  # where none is set; without an update it changes no result
_TAKEN = (
    "computational_stages", "inputs", "infeed_queue", "outfeed_queue", "optimizer_function", "optimizer_stage",
    "outfeed_loss", "outfeed_mask", "accumulate_outfeed", "accumulate_outfeed_dtype",
)  # fmt: skip


class Options:
    """The checked options, and the keywords of `pipeline()` that follow from them.

    Attributes:
        step_size: the micro-batches of one step, over all replicas.
        run_size: those of one call into TensorFlow.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        known = [COUNT, *inspect.signature(pipeline).parameters]
        for name in given:
            if name in _TAKEN:
                raise UserError(f"{name} cannot be set: fit, evaluate and predict take care of it.")
            if name not in known:
                raise UserError(f"{name!r} is not a pipelining option.{suggest(name, known)}")
        counts = [name for name in _COUNT_NAMES if given.get(name) is not None]
        if len(counts) > 1:
            raise UserError(f"{' and '.join(counts)} mean the same. Give one of them.")
        self.count: Optional[int] = whole_number(counts[0], given[counts[0]], 1) if counts else None
        self._keywords = {name: value for name, value in given.items() if name not in _COUNT_NAMES}
        self.device_mapping = self._keywords.get("device_mapping")
        self.reduction = ReductionMethod.parse(self._keywords.setdefault("reduction_method", "mean"))
        self.replicas, serialized, repeats = (
            whole_number(name, given.get(name, 1), 1)
            for name in ("replicas", "batch_serialization_iterations", "repeat_count")
        )
        self.step_size = (self.count or _INFERENCE_COUNT) * serialized * self.replicas
        self.run_size = self.step_size * repeats
        self._has_own_schedule = isinstance(given.get("pipeline_schedule"), Schedule)
        self.takes_any_count = serialized == self.replicas == 1 and not self._has_own_schedule

    def replace(self, **changes: Any) -> "Options":
        return Options({COUNT: self.count, **self._keywords, **changes})

    def or_else(self, planned: Mapping[str, Any]) -> "Options":
        """With the plan's value for each keyword that the user has left open."""
        return self.replace(**{name: value for name, value in planned.items() if self._keywords.get(name) is None})

    def require_count(self) -> int:
        if self.count is None:
            raise UserError(f"Say how many micro-batches make a step: set_pipelining_options({COUNT}=...).")
        return self.count

    def for_planning(self) -> Dict[str, Any]:
        return {name: value for name, value in self._keywords.items() if name not in ("device_mapping", "repeat_count")}

    def require_engine(self) -> None:
        if choose_backend(self._keywords.get("backend")) != "engine":
            raise UserError(
                "Keras models do not run on IPUs, which need micro-batches of one fixed size. To use the host, call "
                "set_pipelining_options(backend='engine')."
            )

    def for_whole_steps(self) -> Dict[str, Any]:
        return dict(self._keywords, gradient_accumulation_count=self.count or _INFERENCE_COUNT)

    def for_any_count(self, count: Any) -> Dict[str, Any]:
        """For a step whose micro-batches may not divide among the replicas, or fit a schedule of the user's own."""
        keywords = dict(self._keywords, gradient_accumulation_count=count, replicas=1, batch_serialization_iterations=1)
        return dict(keywords, pipeline_schedule=None) if self._has_own_schedule else keywords
