"""The two ways to divide a Keras model: a stage for each call of a layer, or cuts in the order of its calls."""

import numbers
from collections import Counter
from dataclasses import dataclass
from typing import Any, Dict, List, Optional, Sequence, Tuple

from pipestages.compose.assignment import Assignment
from pipestages.compose.keras.structure import Call, Structure, call_name
from pipestages.compose.keras.watching import Watch
from pipestages.compose.split_points import START, why_never_called
from pipestages.errors import UserError
from pipestages.tfcompat import tf

Moves = Dict[tf.Operation, int]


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


class Division:
    """A model's stages.

    Attributes:
        groups: the names of each stage's calls.
        layers: those to watch while the model is called.
    """

    def __init__(self, groups: Sequence[Sequence[str]], calls: Sequence[Call]) -> None:
        self.groups, self._calls = groups, calls
        self.layers = [call.layer for call in calls]
        self.stages = {name: stage for stage, group in enumerate(groups) for name in group}

    def moves(self, watch: Watch) -> Moves:
        """The stage of the ops that the watched calls made."""
        stages = {(id(call.layer), call.use): self.stages[call.name] for call in self._calls}
        ops, uses, moves = watch.graph.get_operations(), Counter(), {}  # type: Any, Dict[int, int], Moves
        for made in watch.calls:  # not those within them, so a tied layer's use in a nested model goes with that
            stage = stages.get((id(made.layer), uses[id(made.layer)]))
            uses[id(made.layer)] += 1
            moves.update({} if stage is None else dict.fromkeys(ops[made.ops.start : made.ops.stop], stage))
        for call in self._calls:
            if not uses[id(call.layer)] and id(call.layer) in watch.enclosed:
                raise UserError(why_never_called(call.name, is_enclosed=True))
        return moves

    def one_for_each(self) -> "Division":
        """With a stage for each call, in the order of these stages."""
        return Division([[name] for group in self.groups for name in group], self._calls)


class Cuts(Division):
    """Each stage but the first starts at the call of a layer, and has all that the model does until the next."""

    def __init__(self, structure: Structure, groups: Sequence[Sequence[str]]) -> None:
        super().__init__(groups, [structure.find(group[0]) for group in groups[1:]])

    def moves(self, watch: Watch) -> Moves:
        starts = {(id(call.layer), call.use): call.ops.start for call in watch.all_calls()}
        ops, moves, last = watch.graph.get_operations(), {}, -1
        for stage, cut in enumerate(self._calls, 1):
            start = starts.get((id(cut.layer), cut.use))
            if start is None:
                raise UserError(why_never_called(cut.name, id(cut.layer) in watch.enclosed))
            if start <= last:
                before = self._calls[stage - 2].name
                raise UserError(f"The model does not call {cut.name!r} after {before!r}. List the cuts in its order.")
            moves.update(dict.fromkeys(ops[start:], stage))
            last = start
        return moves

    def one_for_each(self) -> Division:
        return self


def cut_at(structure: Structure, paths: Any) -> Cuts:
    if not isinstance(paths, (list, tuple, str)):
        raise UserError(f"cuts must be a list of paths, such as ['backbone/block_3'], not {paths!r:.60}.")
    return Cuts(structure, [[START], *([path] for path in ([paths] if isinstance(paths, str) else paths))])


def assigned(structure: Structure, given: Any) -> Division:
    """From entries in any order, a number for each call, or an `Assignment`."""
    calls = structure.calls
    if isinstance(given, Assignment):
        names = [name for group in given.stages for name in group]
        if not structure.is_graph or any("/" in name or name == START for name in set(names) - {c.name for c in calls}):
            return Cuts(structure, given.stages)
    calls, stages = _by_name(structure, calls, given)
    for call in calls:
        _check(call, stages)
    for expected, stage in enumerate(sorted(set(stages.values()))):
        if stage != expected:
            raise UserError(f"Stage {expected} has no layers. Number the stages from 0, without gaps.")
    groups = [[call.name for call in calls if stages[call.name] == stage] for stage in sorted(set(stages.values()))]
    return Division(groups, calls)


def _check(call: Call, stages: Dict[str, Any]) -> None:
    stage = stages.get(call.name)
    if stage is None:
        raise UserError(f"The layer {call.name!r} has no pipeline_stage. Every layer needs one.")
    if isinstance(stage, bool) or not isinstance(stage, numbers.Integral) or int(stage) < 0:
        raise UserError(f"The pipeline_stage of {call.name!r} must be a whole number from 0 up, not {stage!r}.")
    for source in call.sources:
        if stages.get(source, 0) > stage:
            raise UserError(
                f"The layer {call.name!r} is on stage {stage}, but takes the output of {source!r}, which is on the "
                f"later stage {stages[source]}. Data flows only to the same stage or a later one."
            )


def _by_name(structure: Structure, calls: List[Call], given: Any) -> Tuple[List[Call], Dict[str, Any]]:
    if isinstance(given, Assignment):
        pairs = [(name, stage) for stage, group in enumerate(given.stages) for name in group]
    elif not isinstance(given, (list, tuple)):
        raise UserError(f"Expected a list like get_pipeline_stage_assignment()'s, not {type(given).__name__}.")
    elif all(isinstance(entry, LayerAssignment) for entry in given):
        calls = _with_inner_calls(structure, calls, given)
        known = {(id(call.layer), call.use): call.name for call in calls}
        pairs = [(known.get((id(one.layer), one.node_index), repr(one)), one.pipeline_stage) for one in given]
    elif len(given) == len(calls):
        pairs = list(zip((call.name for call in calls), given))
    else:
        listed = ", ".join(call.name for call in calls)
        raise UserError(f"There are {len(given)} stage numbers for {len(calls)} layers: {listed}.")
    names, stages = [call.name for call in calls], {}  # type: List[str], Dict[str, Any]
    for name, stage in pairs:
        if name not in names:
            raise UserError(f"{name} is not a layer of this model. Its layers are: {', '.join(names)}.")
        if name in stages:
            raise UserError(f"The layer {name!r} is assigned twice.")
        stages[name] = stage
    return calls, stages


def _with_inner_calls(structure: Structure, calls: List[Call], entries: Sequence[LayerAssignment]) -> List[Call]:
    """A nested model that has no entry gives way to those of its own layers. A subclassed one may repeat a layer."""
    paths, given = structure.paths(), {(id(entry.layer), entry.node_index) for entry in entries}
    others = [key for key in given - {(id(call.layer), call.use) for call in calls} if key[0] in paths]
    order = {(id(entry.layer), entry.node_index): number for number, entry in enumerate(entries)}
    inner = [
        Call(call_name(paths[key][0], use), paths[key][1], use) for key, use in sorted(others, key=order.__getitem__)
    ]
    found: List[Call] = []
    for call in calls:
        is_assigned = (id(call.layer), call.use) in given
        within = [one for one in inner if not is_assigned and one.name.startswith(call.layer.name + "/")]
        again = [one for one in inner if one.layer is call.layer and not structure.is_graph]
        found += [one for one in (within or [call]) + again if one.name not in {other.name for other in found}]
    return found
