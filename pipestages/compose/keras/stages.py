"""Which stage each call of a Keras layer is on."""

import numbers
from dataclasses import dataclass
from typing import Any, Dict, Optional, Sequence

from pipestages.compose.assignment import Assignment
from pipestages.compose.keras.structure import Call
from pipestages.errors import UserError


@dataclass
class LayerAssignment:
    """The stage of one call of a Keras layer.

    Args:
        layer: the layer.
        pipeline_stage: its stage, counted from 0. None means that it has none yet.
        node_index: which call of a shared layer in this model it is, counted from 0.
    """

    layer: Any
    pipeline_stage: Optional[int] = None
    node_index: int = 0

    def __repr__(self) -> str:
        return f"LayerAssignment({self.layer.name!r}, {self.pipeline_stage}, node_index={self.node_index})"


def checked_stages(calls: Sequence[Call], given: Any) -> Dict[str, int]:
    """The stage of each call, from entries in any order, a number for each call, or an `Assignment`."""
    stages = _by_name(calls, given)
    for call in calls:
        stage = stages.get(call.name)
        if stage is None:
            raise UserError(f"The layer {call.name!r} has no pipeline_stage. Every layer needs one.")
        if isinstance(stage, bool) or not isinstance(stage, numbers.Integral) or int(stage) < 0:
            raise UserError(f"The pipeline_stage of {call.name!r} must be a whole number from 0 up, not {stage!r}.")
        for source in call.sources:
            if stages[source] > stage:
                raise UserError(
                    f"The layer {call.name!r} is on stage {stage}, but takes the output of {source!r}, which is on the "
                    f"later stage {stages[source]}. Data flows only to the same stage or a later one."
                )
    for expected, stage in enumerate(sorted(set(stages.values()))):
        if stage != expected:
            raise UserError(f"Stage {expected} has no layers. Number the stages from 0, without gaps.")
    return {call.name: int(stages[call.name]) for call in calls}


def _by_name(calls: Sequence[Call], given: Any) -> Dict[str, Any]:
    names = [call.name for call in calls]
    if isinstance(given, Assignment):
        pairs = [(name, stage) for stage, group in enumerate(given.stages) for name in group]
    elif not isinstance(given, (list, tuple)):
        raise UserError(f"Expected a list like get_pipeline_stage_assignment()'s, not {type(given).__name__}.")
    elif all(isinstance(entry, LayerAssignment) for entry in given):
        known = {(id(call.node.layer), call.use): call.name for call in calls}
        pairs = [(known.get((id(one.layer), one.node_index), repr(one)), one.pipeline_stage) for one in given]
    elif len(given) == len(calls):
        pairs = list(zip(names, given))
    else:
        raise UserError(f"There are {len(given)} stage numbers for {len(calls)} layers: {', '.join(names)}.")
    stages: Dict[str, Any] = {}
    for name, stage in pairs:
        if name not in names:
            raise UserError(f"{name} is not a layer of this model. Its layers are: {', '.join(names)}.")
        if name in stages:
            raise UserError(f"The layer {name!r} is assigned twice.")
        stages[name] = stage
    return stages
