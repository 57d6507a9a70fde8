"""Chooses cuts, schedule and recomputation together, for the lowest simulated step time."""

import sys
from typing import Iterator, Optional, Sequence, Tuple

import numpy as np

from pipestages.errors import UserError
from pipestages.planner.search.descent import Descent
from pipestages.planner.search.frontier import TIE, Found, Frontier
from pipestages.planner.search.plans import Limits, Plan, Profile, size_text
from pipestages.planner.search.spans import Shape, Spans, least_peak
from pipestages.schedule.rules import PipelineSchedule

# Narrow passes find a good plan quickly, and its time lets the last pass discard nearly all others.
_NARROW = (1, 50)
_WIDEST_INEXACT = 2000


def find_plan(profile: Profile, count: int, limits: Limits) -> Plan:
    """Search for the cuts, schedule and recomputation with the lowest simulated step time.

    Args:
        profile: the costs of the model's layers.
        count: the micro-batches in a step.
        limits: the devices, memory and schedules that the plan may use.

    Returns:
        A `Plan`.

    Raises:
        UserError: if no plan fits. It names the layers of the fullest device.

    Example:
        >>> from pipestages.schedule import LayerCost, Limits, Profile, find_plan
        >>> profile = Profile((LayerCost("big", 2, 4), LayerCost("small", 1, 2), LayerCost("head", 1, 2)))
        >>> find_plan(profile, 8, Limits(devices=2)).stages
        (('big',), ('small', 'head'))
    """
    if count < 1 or not profile.layers:
        raise UserError(f"A plan needs a micro-batch and a layer; there are {count} and {len(profile.layers)}.")
    spans, names = Spans(profile, count, limits), tuple(layer.name for layer in profile.layers)
    shapes = [shape for shape in _shapes(spans, limits) if not limits.for_ipus or _suits_ipus(shape, count)]
    best, time, unexplored = None, np.inf, np.inf
    for shape in shapes:
        if spans.floor(shape) < time:
            found = _search(spans, shape, time)
            unexplored = min(unexplored, found.unexplored)
            if found.cuts is not None:
                best, time = (shape, found.cuts), found.time
    if best is None:
        raise UserError(_why_nothing_fits(spans, shapes, names, limits.devices))
    shape, cuts = best
    return Plan(
        stages=tuple(names[start:end] for start, end in zip(cuts, cuts[1:])),
        devices=shape.devices,
        schedule=shape.schedule,
        recompute=tuple(_recomputes(spans, shape, cuts)),
        gap=float(1 - unexplored / time) if unexplored < time * TIE else 0.0,
    )


def _shapes(spans: Spans, limits: Limits) -> Iterator[Shape]:
    """Those with most devices come first: they are usually the fastest, and so rule out the others."""
    schedules = list(limits.schedules)
    if PipelineSchedule.Interleaved in schedules and not spans.weight_gradient.any():  # nothing to hold back
        schedules = [schedule for schedule in schedules if schedule is not PipelineSchedule.ZeroBubble]
    for count in range(min(limits.devices, spans.layers), 0, -1):
        down = tuple(range(count))
        again = down[: spans.layers - count] if count > 1 else ()
        for schedule in schedules:
            if again or count == 1 or not schedule.second_round(down):
                yield Shape(schedule, down + schedule.second_round(again))
            for tail in range(spans.layers - 1, count - 1, -1) if spans.ties and count > 1 else ():
                if any(min(tie) < tail <= max(tie) for tie in spans.ties):
                    yield Shape(schedule, (*down, 0), tail)


def _suits_ipus(shape: Shape, count: int) -> bool:
    stages = len(shape.devices)
    multiple = {PipelineSchedule.Sequential: 1, PipelineSchedule.Grouped: 2 * stages}.get(shape.schedule)
    if shape.schedule is PipelineSchedule.Interleaved and shape.tail is None:
        multiple = stages
    return stages > 1 and multiple is not None and count % multiple == 0


def _search(spans: Spans, shape: Shape, to_beat: float) -> Found:
    if not spans.has_formula(shape):
        return Descent(spans, shape).search(to_beat)
    frontier, best = Frontier(spans.layout(shape)), Found(to_beat, None, np.inf)
    for width in (*_NARROW, sys.maxsize if frontier.formula_is_exact else _WIDEST_INEXACT):
        found = frontier.search(best.time, width)
        best = Found(found.time, found.cuts or best.cuts, found.unexplored)
        if best.unexplored >= best.time:
            break
    return best


def _recomputes(spans: Spans, shape: Shape, cuts: Sequence[int]) -> Sequence[bool]:
    if not spans.has_formula(shape):
        return spans.filled(shape, np.array([cuts]))[1][:, 0].tolist()
    return [bool(flags[span]) for (_, flags), span in zip(spans.choices(shape), zip(cuts, cuts[1:]))]


def _why_nothing_fits(spans: Spans, shapes: Sequence[Shape], names: Sequence[str], devices: int) -> str:
    peaks = filter(None, (_fullest_device(spans, shape) for shape in shapes))
    need, stages = min(peaks, key=lambda peak: peak[0], default=(np.inf, []))
    if not stages:
        return (
            f"No plan for {devices} IPUs has two or more stages, keeps tied weights on one IPU, and suits a count of "
            f"{spans.count}. Change the count, or leave the schedule open."
        )
    parts = [names[start] + (f" to {names[end - 1]}" if end > start + 1 else "") for start, end in stages]
    state, divisible = sum(spans.state[span] for span in stages), any(end > start + 1 for start, end in stages)
    return (
        f"No plan fits in {size_text(spans.room)} on each of {devices} devices. At best, the device with "
        f"{' and '.join(parts)} needs {size_text(need)}, which is {size_text(need - spans.room)} too much: "
        f"{size_text(state)} of weights and their state, and {size_text(need - state)} of stash. "
        f"Allow more memory or a smaller micro-batch{', or use more devices' if divisible else ''}."
    )


def _fullest_device(spans: Spans, shape: Shape) -> Optional[Tuple[float, Sequence[Tuple[int, int]]]]:
    """The lowest possible peak, and the stages of the device that reaches it. None if the shape has no plan."""
    if shape.tail is None and len(set(shape.devices)) < len(shape.devices):
        cuts = Descent(spans, shape).smallest().tolist()
        memory = spans.filled(shape, np.array([cuts]))[0][:, 0]
    else:
        memories = [memory for memory, _ in spans.choices(shape)]
        peak, cuts = least_peak(memories)
        if np.isinf(peak):
            return None
        memory = np.array([one[span] for one, span in zip(memories, zip(cuts, cuts[1:]))])[: max(shape.devices) + 1]
    fullest = memory.argmax()
    return memory[fullest], [span for span, device in zip(zip(cuts, cuts[1:]), shape.devices) if device == fullest]
