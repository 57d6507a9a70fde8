"""Parameter sweeps: every combination of some values, or the rows of a table."""

import itertools
from typing import Any, Dict, List, Sequence

from pipestages.base.documents import normal_spelling

MAX_RUNS = 1000


def sweep(value: Any) -> List[Dict[str, Any]]:
    """The type of the key `sweep`: one mapping of names to values for each run."""
    if isinstance(value, dict):
        names, rows = list(value), _combinations(value)
    elif isinstance(value, list) and len(value) > 1 and all(isinstance(row, list) for row in value):
        names, *rows = value
    else:
        raise ValueError("expected a mapping of keys to lists of values, or a table whose first row names the keys")
    if not all(isinstance(name, str) for name in names) or len(set(map(normal_spelling, names))) < len(names):
        raise ValueError("expected names that all differ")
    for number, row in enumerate(rows, 2):
        if len(row) != len(names):
            raise ValueError(f"row {number} has {len(row)} values, but there are {len(names)} names")
    return [dict(zip(names, row)) for row in rows]


def _combinations(axes: Dict[str, Any]) -> List[Sequence[Any]]:
    choices = [_choices(name, value) for name, value in axes.items()]
    rows: List[Sequence[Any]] = list(itertools.islice(itertools.product(*choices), MAX_RUNS + 1))
    if len(rows) > MAX_RUNS:
        raise ValueError(f"there are more combinations than the limit of {MAX_RUNS:,}")
    return rows


def _choices(name: str, value: Any) -> List[Any]:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    if value is None or value == []:
        raise ValueError(f"{name} has no values")
    return value if isinstance(value, list) else [value]
