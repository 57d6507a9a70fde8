"""The options of a pipeline that is called on batches, and the keywords of `pipeline()` that follow from them."""

import inspect
from typing import Any, Dict, Mapping, Optional

from pipestages.base.values import whole_number
from pipestages.core.backends import ENGINE, choose_backend
from pipestages.core.options import ReductionMethod
from pipestages.core.pipeline import pipeline
from pipestages.errors import UserError, suggest
from pipestages.schedule import Schedule

COUNT = "gradient_accumulation_steps_per_replica"
_COUNT_NAMES = (COUNT, "gradient_accumulation_count", "pipeline_depth")
INFERENCE_COUNT = 8  # where none is set; without an update it changes no result
_TAKEN = (
    "computational_stages", "inputs", "infeed_queue", "outfeed_queue", "optimizer_function", "optimizer_stage",
    "outfeed_loss", "outfeed_mask", "accumulate_outfeed", "accumulate_outfeed_dtype",
)  # fmt: skip


class Options:
    """
    Attributes:
        step_size: the micro-batches of one step, over all replicas.
        repeats: the steps between two calls of Keras' batch callbacks.
        sums: whether to add up the micro-batches' own gradients, and not to take that of the whole batch's loss.
        takes_any_count: whether a short step can run as a full one does.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        known = [COUNT, *inspect.signature(pipeline).parameters]
        for name in given:
            if name in _TAKEN:
                raise UserError(f"{name} cannot be set: the step takes care of it.")
            if name not in known:
                raise UserError(f"{name!r} is not a pipelining option.{suggest(name, known)}")
        counts = [name for name in _COUNT_NAMES if given.get(name) is not None]
        if len(counts) > 1:
            raise UserError(f"{' and '.join(counts)} mean the same. Give one of them.")
        self.count: Optional[int] = whole_number(counts[0], given[counts[0]], 1) if counts else None
        self.keywords = {name: value for name, value in given.items() if name not in _COUNT_NAMES}
        self.sums = ReductionMethod.parse(given.get("reduction_method", "mean")) is ReductionMethod.SUM
        replicas, serialized, self.repeats, merged = (
            whole_number(name, given.get(name, 1), 1)
            for name in ("replicas", "batch_serialization_iterations", "repeat_count", "merge_weight_gradients")
        )
        self.step_size = (self.count or INFERENCE_COUNT) * serialized * replicas
        self._has_own_schedule = isinstance(given.get("pipeline_schedule"), Schedule)
        self.takes_any_count = replicas == merged == 1 and not self._has_own_schedule

    def replace(self, **changes: Any) -> "Options":
        return Options({COUNT: self.count, **self.keywords, **changes})

    def or_else(self, others: Mapping[str, Any]) -> "Options":
        """With the other value for each keyword that the user has left open."""
        return self.replace(**{name: value for name, value in others.items() if self.keywords.get(name) is None})

    def require_engine(self) -> None:
        if choose_backend(self.keywords.get("backend")) != ENGINE:
            raise UserError(
                "Keras models and eager steps do not run on IPUs, which need micro-batches of one fixed size. To use "
                "the host, set the option backend='engine'."
            )

    def for_pipeline(self, count: Any, trains: bool, side_by_side: bool) -> Dict[str, Any]:
        """The keywords for a step of `count` micro-batches, which `side_by_side` makes one replica each."""
        keywords = dict(self.keywords, repeat_count=1, reduction_method=ReductionMethod.SUM)
        keywords["gradient_accumulation_count"] = self.count or INFERENCE_COUNT
        is_full = isinstance(count, int) and count == self.step_size and not side_by_side
        if not is_full:  # its micro-batches may not divide among the replicas
            per_replica, replicas = (1, count) if side_by_side else (count, 1)
            keywords.update(
                gradient_accumulation_count=per_replica, replicas=replicas, batch_serialization_iterations=1
            )
        if not (is_full and trains):
            keywords["merge_weight_gradients"] = 1
            if self._has_own_schedule:
                keywords["pipeline_schedule"] = None
        return keywords
