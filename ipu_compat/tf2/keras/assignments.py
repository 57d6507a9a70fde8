"""The stages of a model's calls: as the vendor lists them, as plain numbers, and as the Keras door takes them."""

import collections
import numbers
from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

from ipu_compat.tf2.keras.calls import LayerCall
from pipestages.compose.keras.stages import Division
from pipestages.compose.keras.structure import Call, call_name

# For each call a stage or None. A nested model has either a stage for all of it, or such a list of its own.
Stages = List[Any]


class LayerAssignment:
    """The stage of one call of a layer."""

    is_nested_model = False

    def __init__(self, layer: Any, node_index: int = 0, pipeline_stage: Optional[int] = None) -> None:
        self.layer, self.node_index, self.pipeline_stage = layer, node_index, pipeline_stage
        self.inbound_layers: List[Any] = []

    def __repr__(self) -> str:
        return f"Layer: {self.layer.name} (node index {self.node_index}) is assigned to stage {self.pipeline_stage}"


class NestedModelAssignment:
    """The stages within one call of a nested model."""

    is_nested_model = True

    def __init__(self, nested_model: Any, node_index: int, pipeline_stage_assignments: Sequence[Any]) -> None:
        self.nested_model = self.layer = nested_model
        self.node_index, self.pipeline_stage_assignments = node_index, pipeline_stage_assignments
        self.inbound_layers: List[Any] = []

    @property
    def pipeline_stage(self) -> Optional[int]:
        """The stage that all its layers share, if they do. Setting it moves them all."""
        found = {entry.pipeline_stage for entry in self.pipeline_stage_assignments}
        return found.pop() if len(found) == 1 else None

    @pipeline_stage.setter
    def pipeline_stage(self, stage: int) -> None:
        for entry in self.pipeline_stage_assignments:
            entry.pipeline_stage = stage

    def __repr__(self) -> str:
        return f"Nested model: {self.layer.name} (node index {self.node_index}) with {self.pipeline_stage_assignments}"


def marked(calls: Sequence[LayerCall], outer: Optional[int] = None) -> Stages:
    """What `PipelineStage` has assigned. A nested model's stage goes for its layers that have none."""
    own = [outer if call.marked is None else call.marked for call in calls]
    return [marked(call.nested, stage) if call.nested else stage for call, stage in zip(calls, own)]


def entries(calls: Sequence[LayerCall], stages: Any) -> List[Any]:
    made: List[Any] = []
    for call, stage in _paired(calls, stages):
        if call.nested:
            made.append(NestedModelAssignment(call.layer, call.node_index, entries(call.nested, stage)))
        else:
            made.append(LayerAssignment(call.layer, call.node_index, stage))
        made[-1].inbound_layers = list(call.inbound_layers)
    return made


def from_entries(calls: Sequence[LayerCall], given: Any) -> Stages:
    """From the vendor's entries, in any order, or from a number for each call."""
    if not isinstance(given, (list, tuple)):
        raise ValueError(f"The pipeline stage assignment needs to be a list, not {type(given).__name__}.")
    if len(given) != len(calls):
        raise ValueError(
            f"The pipeline stage assignment has {len(given)} entries, but the model calls {len(calls)} layers: "
            f"{', '.join(call.layer.name for call in calls)}. Start from get_pipeline_stage_assignment()."
        )
    if not all(isinstance(entry, (LayerAssignment, NestedModelAssignment)) for entry in given):
        return [_checked(call, stage) for call, stage in zip(calls, given)]
    known, stages = {(id(entry.layer), entry.node_index): entry for entry in given}, []
    for call in calls:
        entry = known.get((id(call.layer), call.node_index))
        if entry is None:
            raise ValueError(f"The assignment has no entry for {call.layer.name!r} (node index {call.node_index}).")
        is_open = entry.is_nested_model and call.nested
        stages.append(
            from_entries(call.nested, entry.pipeline_stage_assignments)
            if is_open
            else _checked(call, entry.pipeline_stage)
        )
    return stages


def division(calls: Sequence[LayerCall], stages: Stages) -> Optional[Division]:
    """None if no layer has a stage."""
    leaves = list(_leaves(calls, stages, ""))
    if all(stage is None for _, _, stage in leaves):
        return None
    groups: Dict[int, List[str]] = collections.defaultdict(list)
    uses: Dict[int, int] = collections.Counter()
    made = []
    for path, call, stage in leaves:
        made.append(Call(call_name(path, uses[id(call.layer)]), call.layer, uses[id(call.layer)]))
        uses[id(call.layer)] += 1
        groups[_checked(call, stage)].append(made[-1].name)
    for stage in sorted(set(range(len(groups))) - set(groups)):
        raise ValueError(f"Pipeline stage {stage} has no layers. Number the stages from 0, without gaps.")
    _check_order(calls, stages)
    return Division([groups[stage] for stage in range(len(groups))], made)


def summary(calls: Sequence[LayerCall], stages: Stages) -> List[Tuple[str, str, str]]:
    """The rows of a table."""
    return [("Layer (type) (node index)", "Input Layers", "Pipeline Stage")] + [
        (
            f"{path} ({type(call.layer).__name__}) ({call.node_index})",
            ", ".join(layer.name for layer in call.inbound_layers),
            str(stage),
        )
        for path, call, stage in _leaves(calls, stages, "")
    ]


def _check_order(calls: Sequence[LayerCall], stages: Any) -> None:
    """Between two nested models the engine does so, since it knows which output goes where."""
    pairs = _paired(calls, stages)
    for call, stage in pairs:
        if isinstance(stage, list):
            _check_order(call.nested, stage)
        for source, earlier in (pairs[place] for place in call.sources):
            if isinstance(stage, int) and isinstance(earlier, int) and earlier > stage:
                raise ValueError(
                    f"The layer {call.layer.name!r} in pipeline stage {stage} has a dependency from "
                    f"{source.layer.name!r} in the later stage {earlier}. Data flows only to later stages."
                )


def _checked(call: LayerCall, stage: Any) -> int:
    if stage is None:
        raise ValueError(f"The layer {call.layer.name!r} has no pipeline stage. All layers need one, or none.")
    if isinstance(stage, bool) or not isinstance(stage, numbers.Integral) or int(stage) < 0:
        raise ValueError(f"The pipeline stage of {call.layer.name!r} must be a whole number from 0 up, not {stage!r}.")
    return int(stage)


def _leaves(calls: Sequence[LayerCall], stages: Any, above: str) -> Iterator[Tuple[str, LayerCall, Any]]:
    for call, stage in _paired(calls, stages):
        path = above + call.layer.name
        yield from _leaves(call.nested, stage, path + "/") if call.nested else [(path, call, stage)]


def _paired(calls: Sequence[LayerCall], stages: Any) -> List[Tuple[LayerCall, Any]]:
    if isinstance(stages, list) and len(stages) != len(calls):
        raise ValueError("The model's layers have changed since their stages were assigned. Assign them again.")
    return list(zip(calls, stages if isinstance(stages, list) else [stages] * len(calls)))
