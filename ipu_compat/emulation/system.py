"""The one IPU configuration of the process."""

from typing import Any, Optional

from pipestages.graphcore.config import Summary, summarise

applied: Any = None  # a copy of the IPUConfig in force
announced_ipus: Optional[int] = None  # `install` sets it, for programs that configure after they have built


def summary() -> Summary:
    return Summary((), False) if applied is None else summarise(applied)


def ipu_count(ordinal: int) -> Optional[int]:
    """How many IPUs a TensorFlow device has, or None if nobody has said. Hardware ids do not tell."""
    selected = summary().count(ordinal) if summary().counts else None
    return announced_ipus if selected is None else selected
