"""Which back end runs a program.

A back end is a module with these names: `build_pipeline(spec)`, `Infeed`, `Outfeed`, `cross_replica_sum`,
`cross_replica_mean`, `replica_index`, `apply_across_replicas` and `recomputation_checkpoint`.
"""

import contextlib
import importlib
import os
import threading
from types import ModuleType
from typing import Any, Callable, Iterator, Optional

from pipestages.errors import UserError, suggest

ENGINE = "engine"
GRAPHCORE = "graphcore"
VARIABLE = "PIPESTAGES_BACKEND"
VENDOR_PACKAGE = "tensorflow.python.ipu"
STAND_IN = "__pipestages_stand_in__"  # true in a package that only imitates the vendor's

_PREPARATIONS = ("pipestages", "preparations")  # a key that is no string stays out of saved graphs
_building = threading.local()


def choose_backend(requested: Optional[str] = None) -> str:
    """The back end asked for; else that of the pipeline being built, the environment's, or the one installed."""
    requested = requested or getattr(_building, "name", None)
    source, name = ("backend", requested) if requested else (VARIABLE, os.environ.get(VARIABLE, "").strip())
    if not name:
        package = _vendor_package()
        return ENGINE if package is None or vars(package).get(STAND_IN) else GRAPHCORE
    chosen, choices = str(name).lower(), (ENGINE, GRAPHCORE)
    if chosen not in choices:
        raise UserError(f"{source} is {name!r}; the choices are {ENGINE!r} and {GRAPHCORE!r}.{suggest(name, choices)}")
    if chosen == GRAPHCORE and _vendor_package() is None:
        raise UserError(
            f"{source} is {name!r}, but this TensorFlow has no {VENDOR_PACKAGE}. Install the TensorFlow 1 wheel of "
            f"Graphcore's Poplar SDK, or use {ENGINE!r}, which runs on any TensorFlow."
        )
    return chosen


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


def before_sessions(graph: Any, prepare: Callable[[Any], None]) -> None:
    """Have `prepare(graph)` called whenever a `Session` is opened on `graph`."""
    if prepare not in graph.get_collection(_PREPARATIONS):
        graph.add_to_collection(_PREPARATIONS, prepare)


def prepare_devices(graph: Any) -> None:
    for prepare in graph.get_collection(_PREPARATIONS):
        prepare(graph)


def _vendor_package() -> Optional[ModuleType]:
    try:
        return importlib.import_module(VENDOR_PACKAGE)
    except ModuleNotFoundError as error:
        # A vendor's build that fails to load must say so, and not train on the host instead.
        if (error.name or "").endswith("python.ipu"):
            return None
        raise
