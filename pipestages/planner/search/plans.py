"""The planner's input and output: the costs of layers, and a plan with its predicted time and memory."""

from dataclasses import dataclass, replace
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np

from pipestages.errors import UserError
from pipestages.planner.search.replay import PeakCounts, Transfers, peak_counts, step_times
from pipestages.schedule.rules import PipelineSchedule


@dataclass(frozen=True)
class LayerCost:
    """One layer's costs for one micro-batch, in seconds and bytes.

    Attributes:
        name: the layer's name.
        forward: the time of its forward pass.
        backward: the time of its backward pass, with adding the gradients to their accumulators.
        stash: the bytes that the layer makes and the backward pass needs.
        boundary: the bytes that would cross a cut just before the layer; for the first, the micro-batch.
        state: the bytes of the layer's weights, with their accumulators and optimizer state.
        parameters: the number of elements in those weights.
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
class Connection:
    """The way between two devices.

    Attributes:
        latency: the seconds that the smallest tensor takes.
        bandwidth: bytes for each second, in each direction.
    """

    latency: float
    bandwidth: float


@dataclass(frozen=True)
class Profile:
    """The costs of a model's layers, which `find_plan` searches.

    Attributes:
        layers: a `LayerCost` for each layer, in order.
        update: the seconds of a step that belong to no micro-batch, most of them the weight update's.
        ties: for each weight that several layers use, their positions.
        cores: how many devices can work at once; None if all can.
        measured: false if the figures are estimates from the tensors' shapes.
        connection: the `Connection` between neighbouring devices. None takes transfers to be free.
    """

    layers: Tuple[LayerCost, ...]
    update: float = 0.0
    ties: Tuple[Tuple[int, ...], ...] = ()
    cores: Optional[int] = None
    measured: bool = True
    connection: Optional[Connection] = None


@dataclass(frozen=True)
class Limits:
    """The constraints on a plan.

    Attributes:
        devices: the most devices that it may use.
        memory: the bytes of each device, for weights, accumulators, optimizer state and stash. None is no limit.
        schedules: those to try; of equally fast ones the earliest wins. GPipe is left out because it never beats
            Interleaved, and Looped and ZeroBubbleV because they double the transfers.
        recompute: whether stages recompute where that saves memory. With None, only the devices that would not fit
            otherwise do.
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
    """A way to pipeline a model: its cuts, devices, schedule and recomputation.

    Attributes:
        stages: the names of each stage's layers.
        devices: each stage's device.
        schedule: the `PipelineSchedule`.
        recompute: for each stage, whether it redoes its forward pass.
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
    """The result of `predict`.

    Attributes:
        stages: each stage's layers, summed. `backward` includes recomputation, and `stash` is the peak of a step.
        bubble: the share of the step for which the average device waits, the update aside.
    """

    stages: Tuple[LayerCost, ...]
    step_time: float
    bubble: float


def predict(profile: Profile, plan: Plan, count: int) -> Prediction:
    """Predict the time and memory of one step under a plan.

    Args:
        profile: the costs of the model's layers.
        plan: a `Plan` for those layers.
        count: the micro-batches in a step.

    Returns:
        An object with the `step_time` in seconds, the `bubble` as the share of the step for which the average device
            waits, and a summed `LayerCost` for each of the `stages`.
    """
    by_name = {layer.name: layer for layer in profile.layers}
    held = peak_counts(plan.schedule, plan.devices, count)
    groups = [[by_name[name] for name in names] for names in plan.stages]
    stages = list(map(_stage, groups, held, plan.recompute))
    costs = np.array([[stage.forward, stage.backward, stage.weight_gradient] for stage in stages]).T
    work, devices = count * float(costs[:2].sum()), len(set(plan.devices))
    transfers = transfers_of(profile.connection, np.array([stage.boundary for stage in stages]))
    passes = float(step_times(plan.schedule, plan.devices, count, costs, transfers=transfers))
    step_time = max(passes, work / (profile.cores or devices)) + profile.update
    return Prediction(tuple(stages), step_time, 1 - work / devices / passes if passes else 0.0)


def transfers_of(connection: Optional[Connection], boundaries: np.ndarray) -> Optional[Transfers]:
    return None if connection is None else Transfers(boundaries / connection.bandwidth, connection.latency)


def peak_stash(stash: Any, boundary: Any, held: PeakCounts, recompute: bool) -> Any:
    """A stage's peak stash in bytes. One that recomputes keeps its inputs, and the rest only in a backward pass."""
    return held.in_flight * boundary + (held.in_backward if recompute else held.in_flight) * stash


def size_text(size: float) -> str:
    """Bytes, as people write them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def _stage(layers: Sequence[LayerCost], held: PeakCounts, recompute: bool) -> LayerCost:
    summed = ("forward", "backward", "weight_gradient", "stash", "state", "parameters")
    sums: Dict[str, Any] = {field: sum(getattr(layer, field) for layer in layers) for field in summed}
    whole = replace(layers[0], **sums)
    stash = peak_stash(whole.stash, whole.boundary, held, recompute)
    return replace(whole, backward=whole.backward + recompute * whole.forward, stash=stash)
