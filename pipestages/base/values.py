"""The types of config values.

A type is a function from what a file or `--set` holds to a plain JSON value. It raises ValueError, whose text says
what it expected. YAML scalars arrive as text, so that only the key's type decides what `1e-4`, `010` or `no` means.
"""

import math
import os
import re
import reprlib
from typing import Any, Callable, Dict, List, Optional

from pipestages.base.filesystem.paths import path_text
from pipestages.errors import UserError, suggest

ValueType = Callable[[Any], Any]

_DECIMAL = re.compile(r"[+-]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_LARGEST_INTEGER = 2**63 - 1


def text(value: Any) -> str:
    """The type of text. A number stands for its digits.

    Args:
        value: the raw setting.
    """
    if isinstance(value, bool) or not isinstance(value, (str, int, float)) or "\0" in str(value):
        raise ValueError("expected text")
    return str(value).strip()


def path(value: Any) -> str:
    """The type of a path or a `scheme://` address, with `~` and `$VARIABLES` expanded. It need not exist.

    Args:
        value: the raw setting.
    """
    return path_text(os.path.expanduser(os.path.expandvars(text(value))))


def boolean(value: Any) -> bool:
    """The type of a switch: true or false, also as yes, no, on, off, 1 or 0, in any letter case.

    Args:
        value: the raw setting.
    """
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise ValueError("expected true or false")
    return _TRUTH[word]


def number(minimum: Optional[float] = None, maximum: Optional[float] = None) -> ValueType:
    """Make the type of a finite number within bounds.

    Args:
        minimum: the least that is allowed. None is no limit.
        maximum: the most that is allowed. None is no limit.
    """

    def convert(value: Any) -> float:
        digits = str(value).strip()
        if not _DECIMAL.fullmatch(digits) or not _within(float(digits), minimum, maximum):
            raise ValueError("expected a number" + _describe_bounds(minimum, maximum))
        return float(digits)

    return convert


def positive(value: Any) -> float:
    """The type of a finite number above 0.

    Args:
        value: the raw setting.
    """
    result = number(0)(value)
    if result == 0:
        raise ValueError("expected a number above 0")
    return result


def integer(minimum: Optional[int] = None, maximum: Optional[int] = None) -> ValueType:
    """Make the type of a whole number within bounds. `32.0` and `1e3` are whole.

    Args:
        minimum: the least that is allowed. None is no limit.
        maximum: the most that is allowed. None is no limit.

    Example:
        >>> from pipestages.run import values
        >>> values.integer(minimum=1)("1e3")
        1000
    """

    def convert(value: Any) -> int:
        digits = str(value).strip()
        if not (_DECIMAL.fullmatch(digits) and _within(float(digits), minimum, maximum) and float(digits).is_integer()):
            raise ValueError("expected a whole number" + _describe_bounds(minimum, maximum))
        whole = int(digits) if digits.isdigit() else int(float(digits))
        if abs(whole) > _LARGEST_INTEGER:
            raise ValueError("expected a whole number that fits in 64 bits")
        return whole

    return convert


def checked(name: str, value: Any, value_type: ValueType) -> Any:
    """`value` as `value_type` reads it. Raises UserError, which calls it `name`, if the type refuses it."""
    try:
        return value_type(value)
    except ValueError as error:
        stop = "" if str(error).endswith((".", "?")) else "."
        raise UserError(f"{name} is {reprlib.repr(value)}: {error}{stop}") from None


def whole_number(name: str, value: Any, minimum: int, maximum: Optional[int] = None) -> int:
    """The argument `name`, read as `integer` reads a config's value. Raises UserError if it is none."""
    try:
        return integer(minimum, maximum)(value)
    except ValueError:
        bounds = f", {minimum} or more" if maximum is None else f" from {minimum} to {maximum}"
        raise UserError(f"{name} must be a whole number{bounds}, not {value!r}.") from None


def choice(*names: str) -> ValueType:
    """Make the type of one of several names, in any letter case.

    Args:
        *names: the choices, spelt as the result should be.
    """
    by_lower_case = {name.lower(): name for name in names}

    def convert(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in by_lower_case:
            raise ValueError(f"expected one of {', '.join(names)}.{suggest(word, by_lower_case)}")
        return by_lower_case[word]

    return convert


def list_of(item: ValueType) -> ValueType:
    """Make the type of a list. Text is split at commas, and any other single value is a list of one.

    Args:
        item: the type of each entry.

    Example:
        >>> from pipestages.run import values
        >>> values.list_of(values.integer())("0, 1, 0")
        [0, 1, 0]
    """

    def convert(value: Any) -> List[Any]:
        if isinstance(value, str):
            value = [part for part in value.split(",") if part.strip()]
        entries = value if isinstance(value, (list, tuple)) else [value]
        return [_convert_part(item, entry, f"item {place}") for place, entry in enumerate(entries, 1)]

    return convert


def mapping_of(key: ValueType, item: ValueType) -> ValueType:
    """Make the type of a mapping, such as steps to learning rates.

    Args:
        key: the type of each key.
        item: the type of each value.
    """

    def convert(value: Any) -> Dict[Any, Any]:
        if not isinstance(value, dict):
            raise ValueError("expected a mapping, such as {0: 1.0}")
        result = {_convert_part(key, k, "a key"): _convert_part(item, v, f"entry {k}") for k, v in value.items()}
        if len(result) < len(value):
            raise ValueError("expected a mapping whose keys all differ")
        return result

    return convert


def either(*types: ValueType) -> ValueType:
    """Make a type that accepts what any of several types does.

    Args:
        *types: the types to try, in order. The first that accepts a value converts it.
    """

    def convert(value: Any) -> Any:
        complaints = []
        for value_type in types:
            try:
                return value_type(value)
            except ValueError as error:
                complaints.append(str(error).rstrip("."))
        raise ValueError("; or ".join(complaints))

    return convert


def _convert_part(value_type: ValueType, value: Any, where: str) -> Any:
    try:
        return value_type(value)
    except ValueError as error:
        raise ValueError(f"for {where}, {error}") from None


def _within(value: float, minimum: Optional[float], maximum: Optional[float]) -> bool:
    return math.isfinite(value) and (minimum is None or value >= minimum) and (maximum is None or value <= maximum)


def _describe_bounds(minimum: Optional[float], maximum: Optional[float]) -> str:
    if minimum is None:
        return "" if maximum is None else f" of at most {maximum}"
    return f" of at least {minimum}" if maximum is None else f" from {minimum} to {maximum}"
