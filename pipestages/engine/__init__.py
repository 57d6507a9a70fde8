"""The back end for stock TensorFlow: a compiler whose passes are trace, analyse, kernels, partition and lower.

Code outside meets it only through the names here, in the three groups of `__all__`.
"""

from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.buffers.feeds import Infeed, Outfeed
from pipestages.engine.build import build_pipeline
from pipestages.engine.kernels.code_cache import use_code_cache
from pipestages.engine.registry import BuiltPipeline, built_pipelines, find_built
from pipestages.engine.trace.marks import (
    Enqueue,
    TraceContext,
    apply_across_replicas,
    cross_replica_mean,
    cross_replica_sum,
    current_trace,
    is_cross_replica,
    position_in_step,
    recomputation_checkpoint,
    replica_index,
    skip_step_if,
    tracing,
)
from pipestages.engine.trace.recorder import Phase
from pipestages.engine.trace.tracer import Trace
from pipestages.engine.tuning.sessions import configure_session
from pipestages.engine.tuning.workload import this_machine

use_code_cache()

# fmt: off
__all__ = [
    # `core.backends.Backend`
    "Infeed", "Outfeed", "apply_across_replicas", "build_pipeline", "cross_replica_mean", "cross_replica_sum",
    "recomputation_checkpoint", "replica_index", "skip_step_if",
    # a pipeline that is being traced
    "TraceContext", "current_trace", "position_in_step", "tracing",
    # one that has been built
    "BuiltPipeline", "Dataflow", "Enqueue", "Phase", "Rate", "Trace", "built_pipelines", "configure_session",
    "find_built", "is_cross_replica", "this_machine",
]
