"""The built-in schedules.

A rule gives the ticks at which a stage runs the forward and the backward pass of micro-batch 0, and the ticks from one
micro-batch to the next. Each device takes its stages' actions in tick order. Every action's tick is later than those
of the actions it needs, so no mapping of stages to devices can deadlock. Ticks only order; nothing waits for one.

Legend: d is the stage's place among the p places of the pipeline, and m is the number of micro-batches.

    Interleaved, p=2, m=3     tick   0   1   2   3   4   5   6   7
                              d=0    F0      F1  BW0 F2  BW1     BW2
                              d=1        F0  BW0 F1  BW1 F2  BW2
"""

import itertools
from typing import Callable, Dict, List, NamedTuple, Sequence, Tuple

from pipestages.choice import Choice
from pipestages.schedule.actions import Action, Kind, Schedule


class PipelineSchedule(int, Choice):
    """The order of work within a step. It changes time and memory, never results."""

    Grouped = 0
    Interleaved = 1
    Sequential = 2
    GPipe = 3


class _Ticks(NamedTuple):
    forward: int
    backward: int
    period: int


_RULES: Dict[PipelineSchedule, Callable[[int, int, int], _Ticks]] = {
    PipelineSchedule.Grouped: lambda d, p, m: _Ticks(d, 2 * (p - 1) - d, 1),
    # One forward, one backward: Narayanan et al., arXiv:2006.09503.
    PipelineSchedule.Interleaved: lambda d, p, m: _Ticks(d, 2 * p - 1 - d, 2),
    PipelineSchedule.Sequential: lambda d, p, m: _Ticks(d, 2 * p - 1 - d, 2 * p),
    # Huang et al., arXiv:1811.06965, with the backward passes oldest first so that sums keep their order.
    PipelineSchedule.GPipe: lambda d, p, m: _Ticks(d, m + 2 * (p - 1) - d, 1),
}


def build_schedule(schedule: object, device_mapping: Sequence[int], count: int, training: bool = True) -> Schedule:
    """The actions of `count` micro-batches under a `PipelineSchedule` or its name, stage i on `device_mapping[i]`."""
    member = PipelineSchedule.parse(schedule)
    if not training and member is not PipelineSchedule.Sequential:
        member = PipelineSchedule.Grouped  # without backward passes, the overlapping rules are all the same
    places = _places(device_mapping)
    timed: List[List[Tuple[int, int, Action]]] = [[] for _ in range(max(device_mapping) + 1)]
    for stage, device in enumerate(device_mapping):
        ticks = _RULES[member](places[stage], places[-1] + 1, count)
        passes = [(Kind.F, ticks.forward, stage), (Kind.BW, ticks.backward, 2 * len(places) - stage)]
        for kind, first, rank in passes if training else passes[:1]:
            timed[device] += [(first + i * ticks.period, rank, Action(stage, kind, i)) for i in range(count)]
    return Schedule(tuple(tuple(entry[2] for entry in sorted(entries)) for entries in timed))


def _places(device_mapping: Sequence[int]) -> List[int]:
    """Neighbouring stages on one device cannot overlap, so they share a place, and stash no more than one stage."""
    runs = itertools.groupby(device_mapping)
    return [place for place, (_, stages) in enumerate(runs) for _ in stages]
