"""Chooses cuts, schedule and recomputation together, for the lowest simulated step time."""

import dataclasses
import sys
from dataclasses import dataclass
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from pipestages.errors import UserError
from pipestages.schedule.frontier import Frontier, Layout
from pipestages.schedule.plans import Plan, Profile, in_flight, peak_stash, size_text
from pipestages.schedule.rules import PipelineSchedule

# Narrow passes find a good plan quickly, and its time lets the last pass discard nearly all others.
_NARROW = (1, 50)
_WIDEST_INEXACT = 2000


@dataclass(frozen=True)
class Limits:
    """What a plan must keep to.

    Attributes:
        devices: the most that it may use.
        memory: the bytes of each device, for weights, accumulators, optimizer state and stash.
        schedules: of equally fast ones the earliest wins. GPipe is left out because it never beats Interleaved.
        recompute: None recomputes only the stages that would not fit otherwise.
        for_ipus: layers that use one weight must be on one device, so the last stage may return to the first. The
            number of stages must also suit the schedule and the count.
    """

    devices: int
    memory: Optional[float] = None
    schedules: Tuple[PipelineSchedule, ...] = (
        PipelineSchedule.Interleaved,
        PipelineSchedule.Grouped,
        PipelineSchedule.Sequential,
    )
    recompute: Optional[bool] = None
    for_ipus: bool = False

    def __post_init__(self) -> None:
        if self.devices < 1 or not self.schedules:
            raise UserError(f"A plan needs at least one device and one schedule, not {self}.")


class _Shape(NamedTuple):
    """`tail` is the first layer of a last stage that returns to device 0, if there is one."""

    schedule: PipelineSchedule
    devices: Tuple[int, ...]
    tail: Optional[int] = None


def find_plan(profile: Profile, count: int, limits: Limits) -> Plan:
    """The plan with the lowest simulated time for a step of `count` micro-batches. Raises UserError if none fits."""
    if count < 1 or not profile.layers:
        raise UserError(f"A plan needs a micro-batch and a layer; there are {count} and {len(profile.layers)}.")
    stages = _Stages(profile, count, limits)
    best, time, unexplored = None, np.inf, np.inf
    for shape in stages.shapes():
        if stages.floor(shape) >= time:
            continue
        frontier = Frontier(stages.layout(shape))
        for width in (*_NARROW, sys.maxsize if frontier.formula_is_exact else _WIDEST_INEXACT):
            found = frontier.search(time, width)
            if found.cuts is not None:
                best, time = stages.plan(shape, found.cuts), found.time
            if found.unexplored >= time:
                break
        unexplored = min(unexplored, found.unexplored)
    if best is None:
        raise UserError(stages.why_nothing_fits())
    return dataclasses.replace(best, gap=float(1 - unexplored / time)) if unexplored < time * (1 - 1e-9) else best


class _Stages:
    """Every possible stage. In each matrix, [i, j] is about the layers from i up to but not including j."""

    def __init__(self, profile: Profile, count: int, limits: Limits) -> None:
        self._layers, self._count, self._limits = profile.layers, count, limits
        self._ties = profile.ties if limits.for_ipus else ()
        self._forward, self._backward, self._stash, self._state = (
            _span_sums([getattr(layer, field) for layer in profile.layers])
            for field in ("forward", "backward", "stash", "state")
        )
        self._boundary = np.array([layer.boundary for layer in profile.layers] + [0.0])[:, None]
        self._work = self._forward[0] + self._backward[0]
        self._memories: Dict[Tuple[int, bool], np.ndarray] = {}

    def shapes(self) -> Iterator[_Shape]:
        """Those with most devices come first: they are usually the fastest, and so rule out the others."""
        return filter(self._can_run, self._all_shapes())

    def _can_run(self, shape: _Shape) -> bool:
        stages = len(shape.devices)
        multiple = {PipelineSchedule.Sequential: 1, PipelineSchedule.Grouped: 2 * stages}.get(shape.schedule)
        if shape.schedule is PipelineSchedule.Interleaved and shape.tail is None:
            multiple = stages
        return not self._limits.for_ipus or (stages > 1 and multiple is not None and self._count % multiple == 0)

    def _all_shapes(self) -> Iterator[_Shape]:
        layers = len(self._layers)
        for devices in range(min(self._limits.devices, layers), 0, -1):
            for schedule in self._limits.schedules:
                yield _Shape(schedule, tuple(range(devices)))
                if self._ties and devices > 1:
                    for tail in range(layers - 1, devices - 1, -1):
                        if any(min(tie) < tail <= max(tie) for tie in self._ties):
                            yield _Shape(schedule, (*range(devices), 0), tail)

    def floor(self, shape: _Shape) -> float:
        """A lower bound on the step time that costs nothing to find."""
        side_by_side = 1 if shape.schedule is PipelineSchedule.Sequential else len(set(shape.devices))
        return self._count * max(self._work[-1] / side_by_side, self._shared(shape))

    def layout(self, shape: _Shape) -> Layout:
        backward = []
        for memory, recomputes in self._choices(shape):
            fits = np.isfinite(memory) & (memory <= self._room)
            backward.append(np.where(fits, self._backward + recomputes * self._forward, np.inf))
        return Layout(*shape[:2], self._count, self._forward, backward, self._work, self._shared(shape))

    def plan(self, shape: _Shape, cuts: Sequence[int]) -> Plan:
        spans = list(zip(cuts, cuts[1:]))
        names = tuple(tuple(layer.name for layer in self._layers[start:end]) for start, end in spans)
        recompute = tuple(bool(flags[span]) for (_, flags), span in zip(self._choices(shape), spans))
        return Plan(names, shape.devices, shape.schedule, recompute)

    def why_nothing_fits(self) -> str:
        peaks = map(self._least_memory, self.shapes())
        need, start, end, tail = min(peaks, key=lambda peak: peak[0], default=(np.inf, 0, 0, None))
        if np.isinf(need):
            return (
                f"No plan for {self._limits.devices} IPUs has two or more stages, keeps tied weights on one IPU, and "
                f"suits a count of {self._count}. Change the count, or leave the schedule open."
            )
        names = [layer.name for layer in self._layers]
        culprit = names[start] if end == start + 1 else f"{names[start]} to {names[end - 1]}"
        state = self._state[start, end]
        if tail is not None and start == 0:
            culprit, state = f"{culprit} and {names[tail]} onward", state + self._state[tail, -1]
        remedies = "more memory or a smaller micro-batch" + (", or use more devices" if end > start + 1 else "")
        return (
            f"No plan fits in {size_text(self._room)} on each of {self._limits.devices} devices. At best, the device "
            f"with {culprit} needs {size_text(need)}, which is {size_text(need - self._room)} too much: "
            f"{size_text(state)} of weights and their state, and {size_text(need - state)} of stash. Allow {remedies}."
        )

    @property
    def _room(self) -> float:
        return np.inf if self._limits.memory is None else self._limits.memory

    def _shared(self, shape: _Shape) -> float:
        return 0.0 if shape.tail is None else self._work[-1] - self._work[shape.tail]

    def _choices(self, shape: _Shape) -> Iterator[Tuple[np.ndarray, np.ndarray]]:
        """For each stage, its device's memory (infinite if the stage is not allowed) and whether it recomputes.

        Recomputing only ever adds time, so a stage that fits without it goes without.
        """
        for stage, held in enumerate(in_flight(shape.schedule, shape.devices, self._count)):
            beside = self._memory(1, False)[shape.tail, -1] if stage == 0 and shape.tail is not None else 0
            kept, redone = self._memory(held, False) + beside, self._memory(held, True) + beside
            wanted = kept > self._room if self._limits.recompute is None else self._limits.recompute
            recomputes = np.broadcast_to(wanted & (held > 1), kept.shape)
            yield np.where(self._allowed(shape, stage), np.where(recomputes, redone, kept), np.inf), recomputes

    def _memory(self, held: int, recompute: bool) -> np.ndarray:
        if (held, recompute) not in self._memories:
            self._memories[held, recompute] = self._state + peak_stash(self._stash, self._boundary, held, recompute)
        return self._memories[held, recompute]

    def _allowed(self, shape: _Shape, stage: int) -> np.ndarray:
        """A stage has at least one layer, and its device has all users of a tied weight or none."""
        places = np.arange(len(self._layers) + 1)
        starts, ends = places[:, None], places[None, :]
        if shape.tail is not None and stage == len(shape.devices) - 1:
            return (starts == shape.tail) & (ends == len(self._layers))
        allowed = starts < ends
        for tie in self._ties:
            tail = shape.tail if stage == 0 and shape.tail is not None else np.inf
            users = sum(((starts <= user) & (user < ends)) | (user >= tail) for user in tie)
            allowed = allowed & (users % len(tie) == 0)
        return allowed

    def _least_memory(self, shape: _Shape) -> Tuple[float, int, int, Optional[int]]:
        """The lowest possible peak, and the layers of the stage that reaches it."""
        memories = [memory for memory, _ in self._choices(shape)]
        onward = [np.append(np.full(len(self._layers), np.inf), 0)]
        for memory in reversed(memories):
            onward.insert(0, np.maximum(memory, onward[0]).min(axis=1))
        if np.isinf(onward[0][0]):
            return np.inf, 0, 0, None
        stages: List[Tuple[float, int, int, Optional[int]]] = []
        start = 0
        for memory, rest in zip(memories, onward[1:]):
            end = int(np.maximum(memory[start], rest).argmin())
            stages.append((memory[start, end], start, end, shape.tail))
            start = end
        return max(stages, key=lambda stage: stage[0])


def _span_sums(values: Sequence[float]) -> np.ndarray:
    sums = np.append(0.0, np.cumsum(values, dtype=float))
    return sums[None, :] - sums[:, None]
