"""How many replicas there are, and the refusal of what only a pipeline can replicate."""

import functools
import importlib
from typing import Any, Callable, List, Sequence

from tensorflow.python.saved_model import save_context

from ipu_compat.emulation.computation import Computation, current
from ipu_compat.patches import Patches
from ipu_compat.symbols import NotSupported
from ipu_compat.tf2 import scope
from pipestages.tfcompat import is_eager_outside, tf
from pipestages.tfcompat.tracing_graph import TracingGraph


def count(building: Computation, highest_ipu: int) -> int:
    """For a computation that reaches up to that IPU. It fails as the vendor's does if there are too few."""
    building.use_ipu(highest_ipu)
    for check in building.checks:
        check()
    return building.expected_replicas


def placed_on(ordinal: int) -> Computation:
    building = Computation(None)
    building.place(ordinal)
    return building


def is_in_door() -> bool:
    """Whether a pipeline or a Keras model's step is being traced."""
    return any(isinstance(graph, TracingGraph) for graph in _enclosing_graphs())


def require_one(what: str) -> None:
    """Fail the `tf.function` that is being traced, if it ends up with several replicas.

    It may yet go on to use more IPUs, and so have fewer replicas. Failing within the trace keeps that from the cache.
    """
    graphs, strategy = _enclosing_graphs(), scope.current()
    if not graphs or is_in_door() or not is_eager_outside() or not (current() or strategy):
        return
    if graphs[-1].structured_input_signature is None or save_context.in_save_context():
        return  # Keras traces layers to learn their shapes, and to save them
    building = current() or placed_on(strategy.ordinal if strategy else 0)

    def check() -> None:
        if building.expected_replicas > 1:
            raise NotSupported(
                f"The configured IPUs make {building.expected_replicas} replicas of a function that {what} outside a "
                "pipeline. Only pipelining_ops.pipeline and a Keras model's own steps can be replicated. Use one of "
                f"them, or select {building.width} IPU(s)."
            )

    graphs[-1]._add_scope_exit_callback(check)


def on_one_replica(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        require_one(what)
        return function(*args, **kwargs)

    return checked


def watch_functions(patches: Patches, optimizers: Sequence[Any]) -> None:
    """On IPUs each replica reads an element of its own, and optimizers add up the gradients of all."""
    iterator = importlib.import_module("tensorflow.python.data.ops.iterator_ops").OwnedIterator
    for name in ("__next__", "get_next", "get_next_as_optional"):
        patches.set(iterator, name, on_one_replica(getattr(iterator, name), "reads an iterator"))
    for kind in (*optimizers, tf.train.Optimizer):
        patches.set(kind, "apply_gradients", on_one_replica(kind.apply_gradients, "applies gradients"))


def _enclosing_graphs() -> List[Any]:
    """Those of the functions that are being traced, the innermost first."""
    graphs, graph = [], None if tf.executing_eagerly() else tf.get_default_graph()
    while graph is not None and (graph.building_function or isinstance(graph, TracingGraph)):
        graphs.append(graph)
        graph = None if isinstance(graph, TracingGraph) else graph.outer_graph
    return graphs
