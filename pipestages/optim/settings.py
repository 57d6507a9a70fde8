"""Checks on the numbers that users give optimizers and schedules. Imports no TensorFlow."""

import math
from typing import Any, Callable, Dict, Mapping, Sequence, Tuple

from pipestages.base.values import whole_number
from pipestages.errors import UserError


def number(name: str, value: Any, wanted: str, accepts: Callable[[float], bool]) -> float:
    """`value` as a float. Text is read too, since that is what PyYAML makes of `1e-4`."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not (math.isfinite(result) and accepts(result)):
        raise UserError(f"{name} must be {wanted}, not {value!r}.")
    return result


def positive(name: str, value: Any) -> float:
    return number(name, value, "a number above 0", lambda x: x > 0)


def non_negative(name: str, value: Any) -> float:
    return number(name, value, "a number from 0 up", lambda x: x >= 0)


def fraction(name: str, value: Any) -> float:
    return number(name, value, "a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)


def fragments(names: Sequence[str]) -> Tuple[str, ...]:
    """Parts of variable names. A lone string is one part; taken letter by letter it would match nearly every name."""
    return (names,) if isinstance(names, str) else tuple(names)


def step_table(name: str, table: Any, check: Callable[[str, Any], float]) -> Dict[int, float]:
    """A mapping from step to value, checked and in order. JSON gives the steps as text."""
    if not isinstance(table, Mapping):
        raise UserError(f"{name} must map steps to values, such as {{0: 1.0, 500: 0.5}}, not {table!r}.")
    values = {
        whole_number(f"Each step in {name}", step, 0): check(f"{name}[{step}]", value) for step, value in table.items()
    }
    if len(values) != len(table):
        raise UserError(f"{name} names one step twice: {list(table)}.")
    if 0 not in values:
        raise UserError(f"{name} must say what holds from step 0, but its steps are {sorted(values)}.")
    return dict(sorted(values.items()))
