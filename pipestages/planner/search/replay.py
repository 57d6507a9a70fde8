"""A fast simulator for the search: the step times of many sets of costs at once, and each stage's peak stash."""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from pipestages.schedule.actions import Action, Kind
from pipestages.schedule.rules import PipelineSchedule, build_schedule
from pipestages.schedule.simulator import most_open
from pipestages.schedule.validator import execution_order, needs

LONGEST = 512  # micro-batches; a longer step only repeats its steady state
_LEADS = {PipelineSchedule.Sequential: 0, PipelineSchedule.Interleaved: 1, PipelineSchedule.Grouped: 2}


class PeakCounts(NamedTuple):
    """A stage's peak counts of micro-batches: those between their F and W, and those between their B and W."""

    in_flight: int
    in_backward: int

    @property
    def gains_by_recomputing(self) -> bool:
        return self.in_flight > self.in_backward


class Transfers(NamedTuple):
    """For each stage, the time for which its input fills the connection, and the further time until that arrives."""

    times: np.ndarray
    latency: float


def peak_counts(schedule: PipelineSchedule, devices: Sequence[int], count: int) -> List[PeakCounts]:
    places = np.cumsum(np.diff(devices, prepend=devices[0]) != 0).tolist()
    if schedule in _LEADS:
        return [PeakCounts(min(_LEADS[schedule] * (places[-1] - place) + 1, count), 1) for place in places]
    if schedule is PipelineSchedule.GPipe:
        return [PeakCounts(count, 1)] * len(places)
    if schedule is PipelineSchedule.ZeroBubble:
        return [PeakCounts(min(places[-1] + 1, count), min(place + 1, count)) for place in places]
    actions = _schedule(schedule, tuple(devices), min(count, 4 * len(devices))).devices
    stages = [[one for one in actions[device] if one.stage == stage] for stage, device in enumerate(devices)]
    return [PeakCounts(most_open(own), max(most_open(own, Kind.B), 1)) for own in stages]


def step_times(
    schedule: PipelineSchedule,
    devices: Sequence[int],
    count: int,
    costs: Any,
    longest: int = LONGEST,
    transfers: Optional[Transfers] = None,
) -> np.ndarray:
    """The simulated step times. `costs` is the forward time, the backward time, and W's part of that, by stage."""
    if count > longest:
        half = longest // 2
        short, long = (step_times(schedule, devices, n, costs, LONGEST, transfers) for n in (half, 2 * half))
        return long + (long - short) * (count - 2 * half) / half
    forward, backward, weight_gradient = map(np.asarray, costs)
    times = {Kind.F: forward, Kind.BW: backward, Kind.B: backward - weight_gradient, Kind.W: weight_gradient}
    rows = {kind: list(time) for kind, time in times.items()}
    free: Dict[int, np.ndarray] = dict.fromkeys(devices, np.zeros(forward.shape[1:]))
    ended: List[np.ndarray] = []
    sent: Dict[Tuple[int, bool], np.ndarray] = {}
    for stage, kind, awaited in _order(schedule, tuple(devices), count):
        start = free[devices[stage]]
        for place in awaited:
            arrival = ended[place]
            if transfers is not None:
                way = stage + (kind is not Kind.F), kind is Kind.F
                sent[way] = np.maximum(sent.get(way, 0.0), arrival) + transfers.times[way[0]]
                arrival = sent[way] + transfers.latency
            start = np.maximum(start, arrival)
        ended.append(start + rows[kind][stage])
        free[devices[stage]] = ended[-1]
    return np.max(list(free.values()), axis=0)


_schedule = functools.lru_cache(maxsize=4)(build_schedule)


@functools.lru_cache(maxsize=4)
def _order(schedule: PipelineSchedule, devices: Tuple[int, ...], count: int) -> List[Tuple[int, Kind, List[int]]]:
    """Each action's stage and kind, and the places in this list of what it waits for on other devices."""
    order = execution_order(_schedule(schedule, devices, count))
    places: Dict[Action, int] = {action.parts()[0]: place for place, action in enumerate(order)}

    def awaited(action: Action) -> List[int]:
        return [places[need] for need in needs(action, len(devices)) if devices[need.stage] != devices[action.stage]]

    return [(action.stage, action.kind, awaited(action)) for action in order]
