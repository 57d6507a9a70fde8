"""What the planner reads and what it gives: the costs of layers, and a plan with its predicted time and memory."""

from dataclasses import dataclass
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np

from pipestages.errors import UserError
from pipestages.planner.search.replay import Held, held_by_stage, step_times
from pipestages.schedule.rules import PipelineSchedule


@dataclass(frozen=True)
class LayerCost:
    """One layer's work on one micro-batch, in seconds and bytes.

    Attributes:
        backward: includes adding the gradients to their accumulators.
        stash: the values that the layer makes and the backward pass needs.
        boundary: the values that would cross a cut just before the layer; for the first, the micro-batch.
        state: the layer's weights, with their accumulators and optimizer state.
        weight_gradient: the part of `backward` that no earlier layer waits for.
    """

    name: str
    forward: float
    backward: float
    stash: int = 0
    boundary: int = 0
    state: int = 0
    parameters: int = 0
    weight_gradient: float = 0.0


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
class Limits:
    """What a plan must keep to.

    Attributes:
        devices: the most that it may use.
        memory: the bytes of each device, for weights, accumulators, optimizer state and stash.
        schedules: of equally fast ones the earliest wins. GPipe is left out because it never beats Interleaved,
            and Looped and ZeroBubbleV because they double the transfers, which the simulation takes to be free.
        recompute: None recomputes only on the devices that would not fit otherwise.
        for_ipus: layers that use one weight must be on one device, so the last stage may return to the first. The
            number of stages must also suit the schedule and the count.
    """

    devices: int
    memory: Optional[float] = None
    schedules: Tuple[PipelineSchedule, ...] = (
        PipelineSchedule.Interleaved,
        PipelineSchedule.Grouped,
        PipelineSchedule.Sequential,
        PipelineSchedule.ZeroBubble,
    )
    recompute: Optional[bool] = None
    for_ipus: bool = False

    def __post_init__(self) -> None:
        if self.devices < 1 or not self.schedules:
            raise UserError(f"A plan needs at least one device and one schedule, not {self}.")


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
    held = held_by_stage(plan.schedule, plan.devices, count)
    groups = [[by_name[name] for name in names] for names in plan.stages]
    stages = list(map(_stage, groups, held, plan.recompute))
    costs = np.array([[stage.forward, stage.backward, stage.weight_gradient] for stage in stages]).T
    work, devices = count * float(costs[:2].sum()), len(set(plan.devices))
    passes = float(step_times(plan.schedule, plan.devices, count, costs))
    step_time = max(passes, work / (profile.cores or devices)) + profile.update
    return Prediction(tuple(stages), step_time, 1 - work / devices / passes if passes else 0.0)


def peak_stash(stash: Any, boundary: Any, held: Held, recompute: bool) -> Any:
    """A stage that recomputes keeps only its inputs, and the other values for the length of a backward pass."""
    return held.in_flight * boundary + (held.in_backward if recompute else held.in_flight) * stash


def size_text(size: float) -> str:
    """Bytes, as people write them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def _stage(layers: Sequence[LayerCost], held: Held, recompute: bool) -> LayerCost:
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
        weight_gradient=total("weight_gradient"),
    )
