"""The simulator: a schedule's step time and peak stash, for given costs."""

import itertools
from dataclasses import dataclass
from typing import Dict, Iterable, Sequence, Tuple, Union

from pipestages.schedule.actions import Action, Kind, Schedule
from pipestages.schedule.validator import execution_order, needs


@dataclass(frozen=True)
class Costs:
    """One stage's times for one micro-batch, in any unit.

    Attributes:
        forward: the time of F.
        input_gradient: the time of B.
        weight_gradient: the time of W.
        transfer: the time for which its input, or that input's gradient, fills the connection to the stage before.
        latency: the further time until that arrives. Neither counts within one device.
    """

    forward: float = 1.0
    input_gradient: float = 1.0
    weight_gradient: float = 1.0
    transfer: float = 0.0
    latency: float = 0.0

    def of(self, kind: Kind) -> float:
        """The time of one action.

        Args:
            kind: its kind. BW takes the times of B and W together.
        """
        b, w = self.input_gradient, self.weight_gradient
        return {Kind.F: self.forward, Kind.B: b, Kind.W: w, Kind.BW: b + w}[kind]


@dataclass(frozen=True)
class Simulation:
    """The result of `simulate`.

    Attributes:
        spans: when each action starts and ends.
        step_time: when the last one ends.
        bubble: the step time less the working time of the busiest device.
        stash: for each stage, the most micro-batches that are between their F and their W at once.
        device_stash: for each device, the most that its stages hold together.
    """

    spans: Dict[Action, Tuple[float, float]]
    step_time: float
    bubble: float
    stash: Tuple[int, ...]
    device_stash: Tuple[int, ...]


def simulate(schedule: Schedule, costs: Union[Costs, Sequence[Costs], None] = None) -> Simulation:
    """Simulate one step. Each action starts as soon as its device is free and its inputs have arrived.

    Args:
        schedule: the `Schedule` to run.
        costs: one `Costs` for all stages, or one for each. With None, F, B and W each take 1.

    Returns:
        A `Simulation`.

    Example:
        >>> from pipestages.schedule import build_schedule, simulate
        >>> result = simulate(build_schedule("Interleaved", [0, 1], count=4))
        >>> result.step_time, result.bubble, result.stash
        (15.0, 3.0, (2, 1))
    """
    order = execution_order(schedule)
    devices = schedule.stage_devices
    per_stage = costs if isinstance(costs, Sequence) else [costs or Costs()] * len(devices)
    if len(per_stage) != len(devices):
        raise ValueError(f"The schedule has {len(devices)} stages, but there are costs for {len(per_stage)}.")
    free, busy = [0.0] * len(schedule.devices), [0.0] * len(schedule.devices)
    spans: Dict[Action, Tuple[float, float]] = {}
    ended: Dict[Action, float] = {}
    sent: Dict[Tuple[int, Kind], float] = {}

    def arrival(need: Action, stage: int) -> float:
        if devices[need.stage] == devices[stage]:
            return ended[need]
        connection, way = per_stage[max(need.stage, stage)], (need.stage, need.kind)
        sent[way] = max(sent.get(way, 0.0), ended[need]) + connection.transfer
        return sent[way] + connection.latency

    for action in order:
        device, cost = devices[action.stage], per_stage[action.stage].of(action.kind)
        start = max([free[device]] + [arrival(need, action.stage) for need in needs(action, len(devices))])
        free[device] = start + cost
        busy[device] += cost
        spans[action] = (start, free[device])
        ended.update((part, free[device]) for part in action.parts())
    own = [[a for a in schedule.devices[devices[stage]] if a.stage == stage] for stage in range(len(devices))]
    stashes = [tuple(most_open(actions) * schedule.trains for actions in lists) for lists in (own, schedule.devices)]
    return Simulation(spans, max(free), max(free) - max(busy), *stashes)


def most_open(actions: Iterable[Action], opening: Kind = Kind.F) -> int:
    """The most micro-batches that are at once between an action of the kind `opening` and their W."""
    changes = ((action.kind is opening) - (action.kind in (Kind.W, Kind.BW)) for action in actions)
    return max(itertools.accumulate(changes), default=0)
