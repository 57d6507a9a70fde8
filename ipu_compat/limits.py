"""Whether the limits that only an IPU has are enforced."""

from typing import Type

FLAG = "--no-hardware-limits"
WAY_OUT = f"Only an IPU has this limit: {FLAG}, or install(hardware_limits=False), lifts it."

enforced = True  # `install` sets it


def refuse(kind: Type[Exception], message: str) -> None:
    """Raise `kind`, with the way out, if the limits are enforced."""
    if enforced:
        raise kind(f"{message} {WAY_OUT}")
