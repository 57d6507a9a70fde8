"""The interface of a back end, and the choice of the one that runs a program."""

import contextlib
import importlib
import os
import threading
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterator, Optional, cast

from typing_extensions import Protocol

from pipestages.errors import UserError, suggest

if TYPE_CHECKING:
    from pipestages.core.spec import PipelineSpec
    from pipestages.tfcompat import tf

ENGINE = "engine"
GRAPHCORE = "graphcore"
VARIABLE = "PIPESTAGES_BACKEND"
VENDOR_PACKAGE = "tensorflow.python.ipu"
STAND_IN = "__pipestages_stand_in__"  # true in a package that only imitates the vendor's

_PREPARATIONS = ("pipestages", "preparations")  # a key that is no string stays out of saved graphs
_building = threading.local()


class Backend(Protocol):
    """The interface of a back end, which the modules `pipestages.engine` and `pipestages.graphcore` implement.

    Each name implements the public one that is called alike. `Infeed` and `Outfeed` make a queue's `native`.
    """

    Infeed: Callable[..., Any]
    Outfeed: Callable[..., Any]
    build_pipeline: Callable[["PipelineSpec"], "tf.Operation"]
    cross_replica_sum: Callable[["tf.Tensor", Optional[int], Optional[str]], "tf.Tensor"]
    cross_replica_mean: Callable[["tf.Tensor", Optional[int], Optional[str]], "tf.Tensor"]
    replica_index: Callable[[], "tf.Tensor"]
    apply_across_replicas: Callable[..., "tf.Operation"]
    recomputation_checkpoint: Callable[[Any, Optional[str]], Any]
    skip_step_if: Callable[["tf.Tensor"], None]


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


def load_backend(requested: Optional[str] = None) -> Backend:
    return cast(Backend, importlib.import_module("pipestages." + choose_backend(requested)))


@contextlib.contextmanager
def building_on(name: str) -> Iterator[None]:
    """Make `name` the back end of everything that a pipeline's stages and optimizer call."""
    before = getattr(_building, "name", None)
    _building.name = name
    try:
        yield
    finally:
        _building.name = before


def before_sessions(graph: "tf.Graph", prepare: Callable[["tf.Graph"], None]) -> None:
    """Have `prepare(graph)` called whenever a `Session` is opened on `graph`."""
    if prepare not in graph.get_collection(_PREPARATIONS):
        graph.add_to_collection(_PREPARATIONS, prepare)


def prepare_devices(graph: "tf.Graph") -> None:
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
