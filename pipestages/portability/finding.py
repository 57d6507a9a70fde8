"""The record that every check gives."""

from dataclasses import dataclass
from typing import Iterable

from pipestages.errors import UserError

_LISTED = 4


@dataclass(frozen=True)
class Finding:
    """One thing that does not carry over to an IPU, as `check_portable` lists it.

    Attributes:
        kind: a fixed word to select by, such as "count" or "outer_tensor". docs/ipu.md lists them.
        message: the place, the cause and the way out.
        refused: the pipeline does not build or run on an IPU. If false it runs, and may give other results.
    """

    kind: str
    message: str
    refused: bool = True

    def __str__(self) -> str:
        return self.message


def refuse(findings: Iterable[Finding]) -> None:
    """Raise one error for all the findings that stop a pipeline, if there are any."""
    messages = [finding.message for finding in findings if finding.refused]
    if messages:
        raise UserError("\n".join(messages))


def listed(names: Iterable[str]) -> str:
    """The first few distinct names, and how many are left out."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_LISTED]) + (f" and {len(distinct) - _LISTED} more" if len(distinct) > _LISTED else "")
