"""The best cuts where the step time has no formula, as when transfers take time, found by simulating them.

If the cuts are few, all are tried. Otherwise the search starts from those that minimise a lower bound, and keeps
moving a layer from one stage to another for as long as that helps.
"""

import itertools
from typing import Optional, Tuple

import numpy as np

from pipestages.planner.search.frontier import TIE, Found
from pipestages.planner.search.plans import transfers_of
from pipestages.planner.search.replay import LONGEST, step_times
from pipestages.planner.search.spans import Shape, Spans, least_peak

_MOST_SIMULATED = 5_000_000  # actions, to try all cuts
_MOST_MOVES = 12  # once the stages fit


class Descent:
    def __init__(self, spans: Spans, shape: Shape) -> None:
        self._spans, self._shape, self._stages = spans, shape, len(shape.devices)
        # No stage starts before the first micro-batch has reached it.
        waits = spans.forward[0][:, None]
        bounds = [waits + spans.count * (spans.forward + backward) for backward in spans.layout(shape).backward]
        self._lower_bound, self._start = least_peak(bounds)

    def search(self, to_beat: float) -> Found:
        if self._lower_bound >= to_beat * TIE:
            return Found(to_beat, None, np.inf)
        cuts, unexplored = self._all_cuts(), np.inf
        if cuts is None:
            cuts, unexplored = self._descend(), max(self._lower_bound, self._spans.floor(self._shape))
        excess, times = self._score(cuts, LONGEST)
        best = np.lexsort((times, excess))[0]
        if excess[best] or times[best] >= to_beat * TIE:
            return Found(to_beat, None, unexplored)
        return Found(float(times[best]), tuple(cuts[best].tolist()), unexplored)

    def smallest(self) -> np.ndarray:
        """The cuts whose fullest device is the least full."""
        cuts = self._all_cuts()
        if cuts is None:
            self._start = least_peak([memory for memory, _ in self._spans.choices(self._shape)])[1]
            cuts = self._descend()
        return cuts[self._spans.filled(self._shape, cuts)[0].max(axis=0).argmin()]

    def _all_cuts(self) -> Optional[np.ndarray]:
        layers, actions = self._spans.layers, 3 * self._stages * min(self._spans.count, LONGEST)
        ways = np.prod([(layers - cut) / cut for cut in range(1, self._stages)])
        if ways * actions > _MOST_SIMULATED:
            return None
        return np.array([(0, *cuts, layers) for cuts in itertools.combinations(range(1, layers), self._stages - 1)])

    def _descend(self) -> np.ndarray:
        places = np.arange(self._stages + 1)
        shifts = [(first <= places) & (places < end) for first, end in itertools.combinations(places[1:], 2)]
        moves = np.array([0 * places] + [sign * shift for shift in shifts for sign in (1, -1)])
        cuts, made = np.array(self._start), 0
        while made < _MOST_MOVES:
            near = cuts + moves
            near = near[(np.diff(near) > 0).all(axis=1)]
            excess, times = self._score(near, 4 * len(set(self._shape.devices)))
            best = np.lexsort((times, excess))[0]
            if best == 0:
                break
            cuts, made = near[best], made + (not excess[0])
        return cuts[None]

    def _score(self, cuts: np.ndarray, longest: int) -> Tuple[np.ndarray, np.ndarray]:
        """For each row of `cuts`, the bytes that do not fit and the step time."""
        spans, shape, stages = self._spans, self._shape, (cuts.T[:-1], cuts.T[1:])
        memory, recomputes = spans.filled(shape, cuts)
        forward = spans.forward[stages]
        costs = forward, spans.backward[stages] + recomputes * forward, spans.weight_gradient[stages]
        excess = np.maximum(memory - spans.room, 0).sum(axis=0)
        transfers = transfers_of(spans.connection, spans.boundary[stages[0], 0])
        return excess, step_times(shape.schedule, shape.devices, spans.count, costs, longest, transfers)
