"""What the planner reads and what it gives: the costs of layers, and a plan with its predicted time and memory."""

from dataclasses import dataclass
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np

from pipestages.schedule.actions import Action, Kind
from pipestages.schedule.rules import PipelineSchedule, build_schedule
from pipestages.schedule.validator import execution_order, needs

_LONGEST_SIMULATION = 512  # micro-batches; a longer step only repeats its steady state


@dataclass(frozen=True)
class LayerCost:
    """One layer's work on one micro-batch, in seconds and bytes.

    Attributes:
        backward: includes adding the gradients to their accumulators.
        stash: the values that the layer makes and the backward pass needs.
        boundary: the values that would cross a cut just before the layer; for the first, the micro-batch.
        state: the layer's weights, with their accumulators and optimizer state.
    """

    name: str
    forward: float
    backward: float
    stash: int = 0
    boundary: int = 0
    state: int = 0
    parameters: int = 0


@dataclass(frozen=True)
class Profile:
    """A model's layers, in order.

    Attributes:
        update: the seconds of a step that belong to no micro-batch, most of them the weight update's.
        ties: for each weight that several layers use, their positions.
        cores: how many devices can work at once; None if all can.
        measured: false if the figures are estimates from the tensors' shapes.
    """

    layers: Tuple[LayerCost, ...]
    update: float = 0.0
    ties: Tuple[Tuple[int, ...], ...] = ()
    cores: Optional[int] = None
    measured: bool = True


@dataclass(frozen=True)
class Plan:
    """Each stage's layers and device, the schedule, and which stages recompute.

    Attributes:
        gap: 0 if no plan has a lower simulated step time; otherwise the largest share by which one might.
    """

    stages: Tuple[Tuple[str, ...], ...]
    devices: Tuple[int, ...]
    schedule: PipelineSchedule
    recompute: Tuple[bool, ...]
    gap: float = 0.0

    @property
    def options(self) -> Dict[str, Any]:
        """The plan's keywords of `pipeline()`, beside the stages and their devices."""
        return {"pipeline_schedule": self.schedule, "recompute": list(self.recompute)}


@dataclass(frozen=True)
class Prediction:
    """
    Attributes:
        stages: each stage's layers, summed. `backward` includes recomputation, and `stash` is the peak of a step.
        bubble: the share of the step for which the average device waits, the update aside.
    """

    stages: Tuple[LayerCost, ...]
    step_time: float
    bubble: float


def predict(profile: Profile, plan: Plan, count: int) -> Prediction:
    """What a step of `count` micro-batches would take under `plan`."""
    by_name = {layer.name: layer for layer in profile.layers}
    held = in_flight(plan.schedule, plan.devices, count)
    groups = [[by_name[name] for name in names] for names in plan.stages]
    stages = list(map(_stage, groups, held, plan.recompute))
    forward, backward = np.array([[stage.forward, stage.backward] for stage in stages]).T
    work, devices = count * float(forward.sum() + backward.sum()), len(set(plan.devices))
    passes = float(simulated_times(plan.schedule, plan.devices, count, forward, backward))
    step_time = max(passes, work / (profile.cores or devices)) + profile.update
    return Prediction(tuple(stages), step_time, 1 - work / devices / passes if passes else 0.0)


def in_flight(schedule: PipelineSchedule, devices: Sequence[int], count: int) -> List[int]:
    """For each stage, the most micro-batches that are between its forward and its backward pass."""
    places = np.cumsum(np.diff(devices, prepend=devices[0]) != 0)
    lead = {PipelineSchedule.Sequential: 0, PipelineSchedule.Interleaved: 1, PipelineSchedule.Grouped: 2}.get(schedule)
    return [count if lead is None else min(lead * int(places[-1] - place) + 1, count) for place in places]


def peak_stash(stash: Any, boundary: Any, held: int, recompute: bool) -> Any:
    """A stage that recomputes keeps only its inputs, and the other values of one micro-batch at a time."""
    return held * boundary + (1 if recompute else held) * stash


def simulated_times(schedule: PipelineSchedule, devices: Sequence[int], count: int, forward: Any, backward: Any) -> Any:
    """The step time that `simulate` gives, for many sets of costs at once. Their first axis is the stage."""
    if count > _LONGEST_SIMULATION:
        half = _LONGEST_SIMULATION // 2
        short, long = (simulated_times(schedule, devices, n, forward, backward) for n in (half, 2 * half))
        return long + (long - short) * (count - 2 * half) / half
    free: Dict[int, Any] = dict.fromkeys(devices, 0.0)
    ended: Dict[Action, Any] = {}
    for action in execution_order(build_schedule(schedule, devices, count)):
        start = free[devices[action.stage]]
        for need in needs(action, len(devices)):
            start = np.maximum(start, ended.pop(need) if need.stage > action.stage else ended[need])
        end = start + (forward if action.kind is Kind.F else backward)[action.stage]
        free[devices[action.stage]] = ended[action.parts()[0]] = end
    return np.max(list(free.values()), axis=0)


def size_text(size: float) -> str:
    """Bytes, as people write them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def _stage(layers: Sequence[LayerCost], held: int, recompute: bool) -> LayerCost:
    def total(field: str) -> Any:
        return sum(getattr(layer, field) for layer in layers)

    return LayerCost(
        name=layers[0].name,
        forward=total("forward"),
        backward=total("backward") + recompute * total("forward"),
        stash=peak_stash(total("stash"), layers[0].boundary, held, recompute),
        boundary=layers[0].boundary,
        state=total("state"),
        parameters=total("parameters"),
    )
