"""Learning-rate schedules: functions, run on the host, from the number of updates done to the next one's rate.

Imports no TensorFlow.
"""

import bisect
import math
from typing import Any, Callable, Mapping, Sequence

from pipestages.errors import UserError, suggest
from pipestages.optim import settings

Schedule = Callable[[int], float]

# The values of `lr_schedule`. The first is the default.
BERT_SCHEDULES = ("polynomial_decay", "cosine_decay", "natural_exponential", "custom", "constant")
RESNET_SCHEDULES = ("stepped", "cosine", "polynomial_decay_lr", "exponential", "constant")
_BERT_FLOOR = 1e-7


def constant(rate: float) -> Schedule:
    """A learning-rate schedule that never changes.

    Args:
        rate: the rate of every step.
    """
    return lambda step: rate


def by_step(rates: Mapping[Any, float]) -> Schedule:
    """A learning-rate schedule from a table.

    Args:
        rates: from a step to the rate that holds from then on. It must have step 0.
    """
    steps, values = zip(*settings.step_table("lr_schedule_by_step", rates, settings.non_negative).items())
    return lambda step: values[bisect.bisect_right(steps, step) - 1]


def stepped(peak: float, boundaries: Sequence[float], factor: float = 0.1) -> Schedule:
    """A learning-rate schedule that drops at given steps.

    Args:
        peak: the rate before the first drop.
        boundaries: the steps of the drops.
        factor: what each drop multiplies the rate by.
    """
    return lambda step: peak * factor ** sum(step >= boundary for boundary in boundaries)


def exponential(peak: float, factor: float, interval: float, start: float = 0) -> Schedule:
    """A learning-rate schedule that drops at even intervals.

    Args:
        peak: the rate before the first drop.
        factor: what each drop multiplies the rate by.
        interval: the steps between drops.
        start: the step at which the first interval begins.
    """
    return lambda step: peak * factor ** math.floor(max(step - start, 0) / interval)


def polynomial(peak: float, end: float, power: float = 1.0, final: float = 0.0, start: float = 0) -> Schedule:
    """A learning-rate schedule that falls along a polynomial, and then stays at `final`.

    Args:
        peak: the rate up to step `start`.
        end: the step at which it reaches `final`.
        power: the exponent; 1 is a straight line.
        final: the last rate.
        start: the step at which the fall begins.
    """
    return lambda step: (peak - final) * (1 - _progress(step, start, end)) ** power + final


def cosine(peak: float, end: float, start: float = 0) -> Schedule:
    """A learning-rate schedule that falls to 0 along half a cosine wave.

    Args:
        peak: the rate up to step `start`.
        end: the step at which it reaches 0.
        start: the step at which the fall begins.
    """
    return lambda step: peak / 2 * (1 + math.cos(math.pi * _progress(step, start, end)))


def warm_up(schedule: Schedule, steps: float, power: float = 1.0) -> Schedule:
    """A learning-rate schedule that multiplies another by a ramp from 0 to 1.

    Args:
        schedule: the other schedule, a function from the step to a rate.
        steps: the length of the ramp.
        power: its exponent; 1 is a straight line.

    Example:
        >>> from pipestages.optim import rates
        >>> schedule = rates.warm_up(rates.stepped(1.0, [6], factor=0.5), steps=4)
        >>> [schedule(step) for step in range(8)]
        [0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 0.5, 0.5]
    """
    return lambda step: schedule(step) * ((step / steps) ** power if step < steps else 1.0)


def held(schedule: Schedule, steps: int, end: int) -> Schedule:
    """A learning-rate schedule that holds another's rate over each block of steps, at its value in the block's middle.

    Args:
        schedule: the other schedule, a function from the step to a rate.
        steps: the length of a block.
        end: the length of the run, which cuts the last block short.

    Example:
        >>> from pipestages.optim import rates
        >>> schedule = rates.held(lambda step: step, steps=4, end=10)
        >>> [schedule(step) for step in range(10)]
        [2, 2, 2, 2, 6, 6, 6, 6, 9, 9]
    """

    def rate(step: int) -> float:
        first = step - step % steps
        return schedule(first + min(steps, max(end - first, 0)) // 2)

    return rate


def bert_schedule(opts: Mapping[str, Any], total_steps: int) -> Schedule:
    """The learning-rate schedule of a Graphcore BERT config.

    Args:
        opts: the config, with `lr_schedule` and the keys that this schedule reads.
        total_steps: the length of the run.
    """
    name = _name(opts, BERT_SCHEDULES)
    if name == "custom":
        return by_step(_setting(opts, "lr_schedule_by_step", lambda _, table: table))
    peak = _setting(opts, "base_learning_rate", settings.non_negative)
    warmup = _bert_warmup(opts, total_steps)
    if name == "constant":
        return warm_up(constant(peak), warmup)
    if name == "natural_exponential":
        factor = math.exp(-_setting(opts, "decay_rate", settings.non_negative))
        return warm_up(exponential(peak, factor, _setting(opts, "decay_steps", settings.positive), warmup), warmup)

    powers = _setting(opts, "lr_power", _powers, default=1)
    if name == "cosine_decay":
        decay = cosine(peak, total_steps, warmup)
    elif list(powers) == [1]:
        decay = _bert_linear(peak, total_steps, warmup)
    else:
        decay = polynomial(peak, total_steps, powers[-1], _BERT_FLOOR, warmup)
    schedule = warm_up(decay, warmup, powers[0])
    return lambda step: max(schedule(step), _BERT_FLOOR)


def resnet_schedule(opts: Mapping[str, Any], peak: float, total_steps: int, warmup_steps: float) -> Schedule:
    """The learning-rate schedule of a Graphcore CNN config.

    Args:
        opts: the config, with `lr_schedule` and the keys that this schedule reads.
        peak: the rate before any decay.
        total_steps: the length of the run.
        warmup_steps: the length of the linear warm-up.
    """
    name = _name(opts, RESNET_SCHEDULES)
    if name == "stepped":
        boundaries = [part * total_steps for part in _setting(opts, "learning_rate_schedule", _parts_of_run)]
        decay = stepped(peak, boundaries, _setting(opts, "learning_rate_decay", settings.positive, default=0.1))
    elif name == "cosine":
        decay = cosine(peak, total_steps)
    elif name == "polynomial_decay_lr":
        final = _setting(opts, "abs_end_learning_rate", settings.non_negative, default=1e-5 * peak)
        power = _setting(opts, "poly_lr_decay_power", settings.positive, default=2)
        decay = polynomial(peak, total_steps, power, final, warmup_steps)
    elif name == "exponential":
        interval = max(total_steps, 1) / _setting(opts, "lr_drops", settings.positive)
        decay = exponential(peak, _setting(opts, "lr_decay_rate", settings.positive), interval)
    else:
        decay = constant(peak)
    return warm_up(decay, warmup_steps)


def _progress(step: int, start: float, end: float) -> float:
    if step <= start:
        return 0.0
    return 1.0 if step >= end else (step - start) / (end - start)


def _bert_linear(peak: float, total_steps: int, warmup: float) -> Schedule:
    """One step ahead of a plain line, so that the last update has the floor for its rate."""
    line = polynomial(peak, total_steps, start=warmup)
    return lambda step: peak if warmup and step <= warmup else line(step + 1)


def _bert_warmup(opts: Mapping[str, Any], total_steps: int) -> float:
    warmup = _setting(opts, "warmup", settings.non_negative, default=0)
    if warmup > 1 and not warmup.is_integer():
        raise UserError(f"warmup must be a whole number of steps, or a fraction of the run below 1, not {warmup}.")
    return warmup if warmup.is_integer() else warmup * total_steps


def _name(opts: Mapping[str, Any], choices: Sequence[str]) -> str:
    name = str(opts.get("lr_schedule") or choices[0]).strip().lower()
    if name not in choices:
        raise UserError(f"lr_schedule is {name!r}; the choices are {', '.join(choices)}.{suggest(name, choices)}")
    return name


def _setting(opts: Mapping[str, Any], key: str, check: Callable[[str, Any], Any], default: Any = None) -> Any:
    value = default if opts.get(key) in (None, "") else opts[key]
    if value is None:
        raise UserError(f"This learning-rate schedule needs {key}, which is not set.")
    return check(key, value)


def _powers(key: str, value: Any) -> Sequence[float]:
    powers = value if isinstance(value, (list, tuple)) else [value]
    if len(powers) not in (1, 2):
        raise UserError(f"{key} must be one number, or two (for the warm-up and the decay), not {value!r}.")
    return [settings.positive(key, power) for power in powers]


def _parts_of_run(key: str, value: Any) -> Sequence[float]:
    parts = value if isinstance(value, (list, tuple)) else str(value).split(",")
    return [settings.number(f"Each entry of {key}", part, "from 0 to 1", lambda x: 0 <= x <= 1) for part in parts]
