"""The time and memory of every stage that a profile's layers could form."""

from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from pipestages.planner.search.frontier import SCHEDULES_WITH_A_FORMULA, Layout
from pipestages.planner.search.plans import Limits, Profile, peak_stash
from pipestages.planner.search.replay import PeakCounts, peak_counts
from pipestages.schedule.rules import PipelineSchedule


class Shape(NamedTuple):
    """A plan without its cuts. On IPUs, `tail` is the first layer of a last stage that returns to device 0."""

    schedule: PipelineSchedule
    devices: Tuple[int, ...]
    tail: Optional[int] = None


class Spans:
    """The costs of all possible stages. In each matrix, [i, j] is about the layers from i up to but not including j.

    Recomputing only ever adds time, so a device that has room goes without.
    """

    def __init__(self, profile: Profile, count: int, limits: Limits) -> None:
        self.layers, self.count, self._recompute = len(profile.layers), count, limits.recompute
        self.room = np.inf if limits.memory is None else limits.memory
        self.connection = profile.connection
        self.ties = profile.ties if limits.for_ipus else ()
        self.forward, self.backward, self.weight_gradient, self._stash, self.state = (
            _span_sums([getattr(layer, field) for layer in profile.layers])
            for field in ("forward", "backward", "weight_gradient", "stash", "state")
        )
        self.boundary = np.array([layer.boundary for layer in profile.layers] + [0.0])[:, None]
        self._work = self.forward[0] + self.backward[0]
        self._memories: Dict[Tuple[PeakCounts, bool], np.ndarray] = {}

    def has_formula(self, shape: Shape) -> bool:
        """Whether the step time follows from the stages' times alone, without a simulation."""
        return shape.schedule in SCHEDULES_WITH_A_FORMULA and (self.connection is None or shape.tail is not None)

    def floor(self, shape: Shape) -> float:
        """A lower bound on the step time that costs nothing to find."""
        side_by_side = 1 if shape.schedule is PipelineSchedule.Sequential else len(set(shape.devices))
        return self.count * max(self._work[-1] / side_by_side, self._shared(shape))

    def layout(self, shape: Shape) -> Layout:
        backward = []
        for memory, recomputes in self.choices(shape):
            fits = np.isfinite(memory) & (memory <= self.room)
            backward.append(np.where(fits, self.backward + recomputes * self.forward, np.inf))
        return Layout(*shape[:2], self.count, self.forward, backward, self._work, self._shared(shape))

    def choices(self, shape: Shape) -> Iterator[Tuple[np.ndarray, np.ndarray]]:
        """For each stage, its memory with the tail's (infinite if it is not allowed), and whether it recomputes."""
        for stage, held in enumerate(peak_counts(shape.schedule, shape.devices, self.count)):
            beside = 0 if stage or shape.tail is None else self._memory(PeakCounts(1, 1), False)[shape.tail, -1]
            kept, redone = self._memory(held, False) + beside, self._memory(held, True) + beside
            recomputes = self._recomputes(held, kept)
            yield np.where(self._allowed(shape, stage), np.where(recomputes, redone, kept), np.inf), recomputes

    def filled(self, shape: Shape, cuts: np.ndarray) -> Tuple[np.ndarray, np.ndarray]:
        """Each device's memory, and whether each stage recomputes, with a column for each row of `cuts`."""
        stages = list(zip(shape.devices, peak_counts(shape.schedule, shape.devices, self.count), cuts.T, cuts.T[1:]))
        kept, memory = np.zeros((2, max(shape.devices) + 1, len(cuts)))
        for device, held, starts, ends in stages:
            kept[device] += self._memory(held, False)[starts, ends]
        flags = [self._recomputes(held, kept[device]) for device, held, _, _ in stages]
        for (device, held, starts, ends), recomputes in zip(stages, flags):
            memory[device] += np.where(recomputes, *(self._memory(held, one)[starts, ends] for one in (True, False)))
        return memory, np.array(flags)

    def _recomputes(self, held: PeakCounts, kept: np.ndarray) -> np.ndarray:
        wanted = kept > self.room if self._recompute is None else self._recompute
        return np.broadcast_to(wanted & held.gains_by_recomputing, kept.shape)

    def _shared(self, shape: Shape) -> float:
        return 0.0 if shape.tail is None else self._work[-1] - self._work[shape.tail]

    def _memory(self, held: PeakCounts, recompute: bool) -> np.ndarray:
        if (held, recompute) not in self._memories:
            self._memories[held, recompute] = self.state + peak_stash(self._stash, self.boundary, held, recompute)
        return self._memories[held, recompute]

    def _allowed(self, shape: Shape, stage: int) -> np.ndarray:
        """A stage has at least one layer, and its device has all users of a tied weight or none."""
        places = np.arange(self.layers + 1)
        starts, ends = places[:, None], places[None, :]
        if shape.tail is not None and stage == len(shape.devices) - 1:
            return (starts == shape.tail) & (ends == self.layers)
        allowed = starts < ends
        for tie in self.ties:
            tail = shape.tail if stage == 0 and shape.tail is not None else np.inf
            users = sum(((starts <= user) & (user < ends)) | (user >= tail) for user in tie)
            allowed = allowed & (users % len(tie) == 0)
        return allowed


def least_peak(costs: Sequence[np.ndarray]) -> Tuple[float, List[int]]:
    """The lowest that the largest of the stages' costs can be, and cuts that reach it."""
    onward = [np.append(np.full(len(costs[0]) - 1, np.inf), 0)]
    for cost in reversed(costs):
        onward.insert(0, np.maximum(cost, onward[0]).min(axis=1))
    cuts = [0]
    for cost, rest in zip(costs, onward[1:]):
        cuts.append(int(np.maximum(cost[cuts[-1]], rest).argmin()))
    return float(onward[0][0]), cuts


def _span_sums(values: Sequence[float]) -> np.ndarray:
    sums = np.append(0.0, np.cumsum(values, dtype=float))
    return sums[None, :] - sums[:, None]
