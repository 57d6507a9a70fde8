"""Which back end runs a program."""

import os
from typing import Optional

from pipestages.errors import UserError

ENGINE = "engine"
GRAPHCORE = "graphcore"
VARIABLE = "PIPESTAGES_BACKEND"


def choose_backend(requested: Optional[str] = None) -> str:
    """The back end asked for, else the one that the environment forces, else the one that is installed."""
    source, name = ("backend", requested) if requested is not None else (VARIABLE, os.environ.get(VARIABLE))
    if not name:
        return ENGINE
    if str(name).strip().lower() not in (ENGINE, GRAPHCORE):
        raise UserError(f"{source} is {name!r}; the choices are {ENGINE!r} and {GRAPHCORE!r}.")
    return name.strip().lower()
