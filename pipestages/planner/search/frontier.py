"""The best cuts for one schedule and one number of stages.

A step takes as long as the longest chain of actions in it. Let stage s take f and b for its passes and c for both, and
hold w of the m micro-batches. Let P(s) be the sum of c up to s. Under Interleaved and Grouped the longest chain warms
up as far as some stage a, returns to a bottleneck s and stays there, then goes out to a stage z and cools down:

    time = max over s <= a, z of  X(a) + G(s) + Y(z)        X(a) = P(a) + (w - 1) * the largest f up to a
                                                            G(s) = (m - w - 1) * c - P(s - 1)
                                                            Y(z) = P(z) + (w - 1) * the largest b up to z

So the first stages of a plan bear on its time through seven running numbers. The search adds one stage at a time, and
drops a partial plan if a lower bound shows that it cannot beat the best so far, or if another that ends at the same
layer is no worse in all seven. Where a step is too short to have a steady state, or two stages share a device, the
formula is only a lower bound: there the second rule is off, and the finished plans are simulated.
"""

from dataclasses import dataclass
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from pipestages.planner.search.replay import peak_counts, step_times
from pipestages.schedule.rules import PipelineSchedule

TIE = 1 - 1e-9  # a plan must win by more than rounding
SCHEDULES_WITH_A_FORMULA = (
    PipelineSchedule.Interleaved,
    PipelineSchedule.Grouped,
    PipelineSchedule.Sequential,
    PipelineSchedule.GPipe,
)


@dataclass(frozen=True)
class Layout:
    """The search's input. In each matrix, [i, j] is about a stage of the layers from i up to but not including j.

    Attributes:
        backward: for each stage; infinite where the stage is not allowed.
        work: the time of both passes over the first i layers, without recomputation.
        shared: the time per micro-batch for which the last stage takes the first stage's device.
    """

    schedule: PipelineSchedule
    devices: Tuple[int, ...]
    count: int
    forward: np.ndarray
    backward: Sequence[np.ndarray]
    work: np.ndarray
    shared: float = 0.0


class Found(NamedTuple):
    """The best cuts, from 0 to the number of layers. `unexplored` is a lower bound on the plans that were skipped."""

    time: float
    cuts: Optional[Tuple[int, ...]]
    unexplored: float


class Frontier:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._held = [held.in_flight for held in peak_counts(layout.schedule, layout.devices, layout.count)]
        overlaps = layout.schedule in (PipelineSchedule.Interleaved, PipelineSchedule.Grouped)
        own_devices = len(set(layout.devices)) == len(layout.devices)
        self.formula_is_exact = own_devices and (layout.count > self._held[0] or not overlaps)
        # For each stage and each choice of its layers, a lower bound on every plan that goes on from there.
        self._bounds: List[np.ndarray] = []
        onward = np.append(np.full(len(layout.work) - 1, np.inf), 0)
        for stage in reversed(range(len(layout.devices))):
            self._bounds.insert(0, np.maximum(self._stage_bound(stage), onward))
            onward = self._bounds[0].min(axis=1)
        self.lower_bound = float(onward[0])
        self._later_x = self._later_y = [np.zeros(len(layout.work))] * len(layout.devices)

    def search(self, to_beat: float, width: int) -> Found:
        """The best plan that is faster than `to_beat`, keeping the `width` most promising ones after each stage."""
        if self.lower_bound >= to_beat * TIE:
            return Found(to_beat, None, np.inf)
        if np.isfinite(to_beat):
            self._later_x = self._least_onward([self._layout.forward] * len(self._bounds), to_beat)
            self._later_y = self._least_onward(self._layout.backward, to_beat)
        cuts, unexplored = np.zeros((1, 1), int), np.inf
        numbers = np.array([[0, 0, 0, -np.inf, -np.inf, -np.inf, self.lower_bound]]).T
        for stage, bounds in enumerate(self._bounds):
            parents, ends = np.nonzero((bounds < to_beat * TIE)[cuts[:, -1]])
            numbers = self._extend(numbers[:, parents], stage, cuts[parents, -1], ends)
            kept = np.flatnonzero(numbers[-1] < to_beat * TIE)
            kept = kept[np.lexsort((numbers[1:3, kept].sum(axis=0), numbers[-1, kept]))]
            if self.formula_is_exact and width > 1:
                kept = _undominated(numbers, ends, kept)
            if len(kept) > width:
                kept, unexplored = kept[:width], min(unexplored, numbers[-1, kept[width]])
            if not len(kept):
                return Found(to_beat, None, unexplored)
            cuts, numbers = np.column_stack([cuts[parents[kept]], ends[kept]]), numbers[:, kept]
        times = numbers[-1] if self.formula_is_exact else self._simulate(cuts)
        best = times.argmin()
        if times[best] >= to_beat * TIE:
            return Found(to_beat, None, unexplored)
        return Found(float(times[best]), tuple(cuts[best].tolist()), unexplored)

    def _stage_bound(self, stage: int) -> np.ndarray:
        """The longest chains that are known from one stage alone."""
        layout, m, w = self._layout, self._layout.count, self._held[stage]
        allowed = np.isfinite(layout.backward[stage])
        f, b = layout.forward, np.where(allowed, layout.backward[stage], 0)
        c, before, total = f + b, layout.work[:, None], layout.work[-1]
        bound = before + m * (c + layout.shared * (stage == 0))
        bound = np.maximum(bound, total + (m - w) * c + (w - 1) * np.maximum(f, b))
        if m > w:
            bound = np.maximum(bound, 2 * total - before + (m - w - 1) * c)
        return np.where(allowed, bound, np.inf)

    def _least_onward(self, costs: Sequence[np.ndarray], to_beat: float) -> List[np.ndarray]:
        """For each stage and end, the least that the largest X (or Y) of the later stages can be."""
        work = self._layout.work
        onward = [np.zeros(len(work))]
        for stage in range(len(costs) - 1, 0, -1):
            starts, ends = np.nonzero(self._bounds[stage] < to_beat)
            own = work[ends] + (self._held[stage] - 1) * costs[stage][starts, ends]
            onward.insert(0, np.full(len(work), np.inf))
            np.minimum.at(onward[0], starts, np.maximum(own, onward[1][ends]))
        return onward

    def _extend(self, numbers: np.ndarray, stage: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The running numbers after one more stage. The last is a lower bound on the time, and in the end the time."""
        layout, m, w = self._layout, self._layout.count, self._held[stage]
        before, most_f, most_b, g, gx, gy, time = numbers
        f, b = layout.forward[starts, ends], layout.backward[stage][starts, ends]
        through, most_f, most_b = before + f + b, np.maximum(most_f, f), np.maximum(most_b, b)
        total = through + layout.work[-1] - layout.work[ends]
        # The last stage's X and Y are the total, so nothing less than that can count.
        x = np.max([through + (w - 1) * most_f, total, self._later_x[stage][ends]], axis=0)
        y = np.max([through + (w - 1) * most_b, total, self._later_y[stage][ends]], axis=0)
        if m > w:
            g = np.maximum(g, (m - w - 1) * (f + b) - before)
        gx, gy = np.maximum(gx, g + x), np.maximum(gy, g + y)
        chains = [time, self._bounds[stage][starts, ends], gx + y, gy + x]
        chains.append(through + (w - 1) * (most_f + most_b) + (m - w) * (f + b))  # all of GPipe's time
        if layout.schedule is PipelineSchedule.Sequential:
            return np.array([through, *np.zeros((5, len(ends))), m * total])
        return np.array([through, most_f, most_b, g, gx, gy, np.max(chains, axis=0)])

    def _simulate(self, cuts: np.ndarray) -> np.ndarray:
        layout, spans = self._layout, list(zip(cuts.T, cuts.T[1:]))
        forward = [layout.forward[span] for span in spans]
        backward = [matrix[span] for matrix, span in zip(layout.backward, spans)]
        return step_times(layout.schedule, layout.devices, layout.count, (forward, backward, np.zeros_like(forward)))


def _undominated(numbers: np.ndarray, ends: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The candidates, in order, less those for which an earlier one with the same end is as good in every number."""
    keep = np.zeros(len(ends), bool)
    for end in np.unique(ends[candidates]):
        rivals = candidates[ends[candidates] == end]
        while len(rivals):
            keep[rivals[0]] = True
            first = numbers[:, rivals[:1]]
            rivals = rivals[(numbers[:, rivals] < first - 1e-12 * np.abs(np.nan_to_num(first, neginf=0))).any(axis=0)]
    return candidates[keep[candidates]]
