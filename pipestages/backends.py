"""Which back end runs a program.

A back end is a module with these names: `build_pipeline(spec)`, `Infeed`, `Outfeed`, `cross_replica_sum`,
`cross_replica_mean`, `replica_index`, `apply_across_replicas` and `recomputation_checkpoint`.
"""

import contextlib
import importlib
import os
import threading
from typing import Any, Iterator, Optional

from pipestages.errors import UserError

ENGINE = "engine"
GRAPHCORE = "graphcore"
VARIABLE = "PIPESTAGES_BACKEND"

_building = threading.local()


def choose_backend(requested: Optional[str] = None) -> str:
    """The back end asked for; else that of the pipeline being built, the environment's, or the one installed."""
    requested = requested or getattr(_building, "name", None)
    source, name = ("backend", requested) if requested else (VARIABLE, os.environ.get(VARIABLE, "").strip())
    if not name:
        return ENGINE
    if str(name).lower() not in (ENGINE, GRAPHCORE):
        raise UserError(f"{source} is {name!r}; the choices are {ENGINE!r} and {GRAPHCORE!r}.")
    return name.lower()


def load_backend(requested: Optional[str] = None) -> Any:
    return importlib.import_module("pipestages." + choose_backend(requested))


@contextlib.contextmanager
def building_on(name: str) -> Iterator[None]:
    """Make `name` the back end of everything that a pipeline's stages and optimizer call."""
    before = getattr(_building, "name", None)
    _building.name = name
    try:
        yield
    finally:
        _building.name = before
