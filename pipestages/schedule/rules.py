"""The built-in schedules.

A rule gives the ticks at which a stage runs each kind of action for micro-batch 0, and how much later it runs them for
micro-batch i. Each device takes its stages' actions in tick order. Every action's tick is later than those of the
actions it needs, so no mapping of stages to devices and no count can deadlock. Ticks only order; nothing waits for one.

Legend: d is the stage's place among the p places of the pipeline, on n devices; m is the number of micro-batches.

    Interleaved, p=2, m=3     tick   0   1   2   3   4   5   6   7
                              d=0    F0      F1  BW0 F2  BW1     BW2
                              d=1        F0  BW0 F1  BW1 F2  BW2
"""

import itertools
from typing import Callable, Dict, List, NamedTuple, Sequence, Tuple

from pipestages.base.enums import Choice
from pipestages.schedule.actions import Action, Kind, Schedule
from pipestages.schedule.v_shape import zero_bubble_v


class PipelineSchedule(int, Choice):
    """The order of work within a step. It changes time and memory, never results."""

    Grouped = 0
    Interleaved = 1
    Sequential = 2
    GPipe = 3
    ZeroBubble = 4
    Looped = 5
    ZeroBubbleV = 6


class _Ticks(NamedTuple):
    first: Dict[Kind, int]
    delay: Callable[[int], int]


F, B, W, BW = Kind.F, Kind.B, Kind.W, Kind.BW
_RULES: Dict[PipelineSchedule, Callable[[int, int, int, int], _Ticks]] = {
    PipelineSchedule.Grouped: lambda d, p, n, m: _Ticks({F: d, BW: 2 * (p - 1) - d}, lambda i: i),
    # One forward, one backward: Narayanan et al., arXiv:2006.09503.
    PipelineSchedule.Interleaved: lambda d, p, n, m: _Ticks({F: d, BW: 2 * p - 1 - d}, lambda i: 2 * i),
    PipelineSchedule.Sequential: lambda d, p, n, m: _Ticks({F: d, BW: 2 * p - 1 - d}, lambda i: 2 * p * i),
    # Huang et al., arXiv:1811.06965, with the backward passes oldest first so that sums keep their order.
    PipelineSchedule.GPipe: lambda d, p, n, m: _Ticks({F: d, BW: m + 2 * (p - 1) - d}, lambda i: i),
    # ZB-H1 of Qi et al., arXiv:2401.10241: Interleaved, with each W held back by d micro-batches.
    PipelineSchedule.ZeroBubble: lambda d, p, n, m: _Ticks({F: d, B: 2 * p - 1 - d, W: 2 * p - 1 + d}, lambda i: 2 * i),
    # Narayanan et al., arXiv:2104.04473: n micro-batches enter, and the next n when those have made their rounds.
    PipelineSchedule.Looped: lambda d, p, n, m: _Ticks({F: d, BW: 2 * (p - 1) - d}, lambda i: i // n * p + i % n),
}


def build_schedule(schedule: object, device_mapping: Sequence[int], count: int, training: bool = True) -> Schedule:
    """The actions of `count` micro-batches under a `PipelineSchedule` or its name, stage i on `device_mapping[i]`."""
    member = PipelineSchedule.parse(schedule)
    if not training and member is not PipelineSchedule.Sequential:
        member = PipelineSchedule.Grouped  # without backward passes, the overlapping rules are all the same
    if member is PipelineSchedule.ZeroBubbleV:
        return zero_bubble_v(device_mapping, count)
    places = _places(device_mapping)
    timed: List[List[Tuple[int, int, Action]]] = [[] for _ in range(max(device_mapping) + 1)]
    for stage, device in enumerate(device_mapping):
        ticks = _RULES[member](places[stage], places[-1] + 1, len(set(device_mapping)), count)
        for kind in ticks.first if training else [F]:
            rank = stage if kind is F else (3 if kind is W else 2) * len(places) - stage  # within one tick
            timed[device] += [(ticks.first[kind] + ticks.delay(i), rank, Action(stage, kind, i)) for i in range(count)]
    return Schedule(tuple(tuple(entry[2] for entry in sorted(entries)) for entries in timed))


def _places(device_mapping: Sequence[int]) -> List[int]:
    """Neighbouring stages on one device cannot overlap, so they share a place, and stash no more than one stage."""
    runs = itertools.groupby(device_mapping)
    return [place for place, (_, stages) in enumerate(runs) for _ in stages]
