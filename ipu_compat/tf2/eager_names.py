"""The names of TensorFlow 1 that need other code in an eager program. Inside a `tf.Graph` they keep their own."""

import functools
from typing import Any, Callable, Dict

from ipu_compat.symbols import Symbol, refusing
from ipu_compat.tf2 import accumulation, feeds, loops, pipelining, replicas
from ipu_compat.tf2.strategy import EagerStrategy
from ipu_compat.vendor import benchmarks
from ipu_compat.vendor.strategies import Strategy
from pipestages.tfcompat import is_eager_outside, tf


def _infeed_benchmark(infeed_queue: feeds.IPUInfeedQueue, *args: Any, **kwargs: Any) -> tf.Tensor:
    if not isinstance(infeed_queue, feeds.IPUInfeedQueue):
        raise TypeError(f"Expected `infeed_queue` to be of type `IPUInfeedQueue`, not {type(infeed_queue).__name__}.")
    return benchmarks.dataset_benchmark(infeed_queue.dataset, *args, **kwargs)


_EAGER: Dict[str, Any] = {
    "IPUInfeedQueue": feeds.IPUInfeedQueue,
    "IPUOutfeedQueue": feeds.IPUOutfeedQueue,
    "pipeline": pipelining.pipeline,
    "OptimizerFunctionOutput": pipelining.OptimizerFunctionOutput,
    "repeat": loops.repeat,
    "while_loop": loops.while_loop,
    "compile": loops.compile,
    "infeed_benchmark": _infeed_benchmark,
    "GradientAccumulationOptimizerV2": accumulation.GradientAccumulationOptimizerV2,
    "CrossReplicaGradientAccumulationOptimizerV2": accumulation.GradientAccumulationOptimizerV2,  # on its one replica
}
_ACCUMULATE = "Use GradientAccumulationOptimizerV2."
_NEED_A_GRAPH = {
    "GradientAccumulationOptimizer": _ACCUMULATE,
    "CrossReplicaGradientAccumulationOptimizer": _ACCUMULATE,
    "ipu_stateful_gradient_accumulate": _ACCUMULATE,
    "create_host_embedding": "Use an Embedding layer.",
    "fifo": "Keep the values in a tf.Variable.",
}
_ACROSS_REPLICAS = ("cross_replica_sum", "cross_replica_mean", "replication_index", "ipu_replication_normalise")


def value_of(symbol: Symbol) -> Any:
    name, value = symbol.name, symbol.value
    if name in _EAGER:
        return _either(_EAGER[name], value)
    if name in _NEED_A_GRAPH:
        return _either(refusing(name, f"{name} is not supported in an eager program. {_NEED_A_GRAPH[name]}"), value)
    if name in _ACROSS_REPLICAS:
        return _either(_across_replicas(name, value), value)
    if isinstance(value, type) and issubclass(value, Strategy):
        return type(name, (EagerStrategy, value), {})
    return value


def _either(eager: Any, in_graph: Any) -> Any:
    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(kind) if is_eager_outside() else in_graph(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (eager if is_eager_outside() else in_graph)(*args, **kwargs)

    if isinstance(eager, type):
        return type(in_graph.__name__, (eager,), {"__new__": new})
    return functools.wraps(in_graph)(call)


def _across_replicas(name: str, in_pipeline: Callable[..., Any]) -> Callable[..., Any]:
    def alone(x: Any = 0, *args: Any, **kwargs: Any) -> tf.Tensor:
        replicas.require_one(f"calls {name}")
        return tf.constant(0) if name == "replication_index" else tf.identity(x)

    return lambda *args, **kwargs: (in_pipeline if replicas.is_in_door() else alone)(*args, **kwargs)
