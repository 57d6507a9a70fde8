"""The built-in schedules.

A rule gives the ticks at which a stage runs each kind of action for micro-batch 0, and how much later it runs them for
micro-batch i. Each device takes its stages' actions in tick order. No action's tick is earlier than those of the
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
    """The built-in schedules. A schedule orders the work within a step; it changes time and memory, never results.

    Attributes:
        Grouped: in each round, every stage runs one forward and one backward pass. The default of `pipeline()`.
        Interleaved: one forward, one backward (1F1B), with about half of Grouped's stash.
        Sequential: one micro-batch at a time, so that stages never overlap. It has the least stash.
        GPipe: all forward passes, then all backward passes.
        ZeroBubble: ZB-H1, which is 1F1B with the weight gradients held back to fill idle time.
        Looped: interleaved 1F1B, for stages that go round the devices several times, as in `[0, 1, 0, 1]`.
        ZeroBubbleV: ZB-V, for stages that go down the devices and back up, as in `[0, 1, 1, 0]`.
    """

    Grouped = 0
    Interleaved = 1
    Sequential = 2
    GPipe = 3
    ZeroBubble = 4
    Looped = 5
    ZeroBubbleV = 6

    @property
    def backward_follows_forward(self) -> bool:
        """Whether the last stage runs each backward pass before its next forward pass, and so need not recompute."""
        actions = build_schedule(self, [0, 1, 1, 0], 8).actions()
        return "FF" not in "".join(action.kind.value for action in actions if action.stage == 3)

    def second_round(self, devices: Sequence[int]) -> Tuple[int, ...]:
        """The devices of the later stages, if the schedule is made for two stages on each device; otherwise empty.

        Args:
            devices: the devices of the earlier stages, in order.
        """
        return tuple({PipelineSchedule.Looped: devices, PipelineSchedule.ZeroBubbleV: devices[::-1]}.get(self, ()))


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
    """Write out a built-in schedule as a `Schedule`.

    Args:
        schedule: a `PipelineSchedule`, or its name.
        device_mapping: the device of each stage.
        count: the micro-batches in a step.
        training: False leaves out the backward passes.

    Example:
        >>> from pipestages.schedule import build_schedule
        >>> print(build_schedule("Interleaved", [0, 1], count=3))
        0F0 0F1 0BW0 0F2 0BW1 0BW2
        1F0 1BW0 1F1 1BW1 1F2 1BW2
    """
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
