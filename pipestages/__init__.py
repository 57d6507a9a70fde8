"""Pipeline-parallel training for TensorFlow 1-style graphs.

The names below load on first use, so that schedules, configs and `pipestages --help` need no TensorFlow.
"""

import importlib
import os
import sys
import types
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from pipestages.cluster import join_cluster
    from pipestages.collectives import CrossReplicaOptimizer, cross_replica_mean, cross_replica_sum, replica_index
    from pipestages.kernels import Kernels
    from pipestages.markers import recomputation_checkpoint
    from pipestages.optim.precision import PrecisionPolicy
    from pipestages.options import (
        OptimizerFunctionOutput,
        OutfeedMode,
        PipelineStageOptions,
        RecomputationMode,
        ReductionMethod,
    )
    from pipestages.pipeline import pipeline
    from pipestages.portability import check_portable
    from pipestages.queues import InfeedQueue, OutfeedQueue
    from pipestages.schedule import PipelineSchedule
    from pipestages.session import Session, kernels_of

__version__ = "0.1.0"

_HOMES = {
    "CrossReplicaOptimizer": "collectives",
    "InfeedQueue": "queues",
    "Kernels": "kernels",
    "OptimizerFunctionOutput": "options",
    "OutfeedMode": "options",
    "OutfeedQueue": "queues",
    "PipelineSchedule": "schedule",
    "PipelineStageOptions": "options",
    "PrecisionPolicy": "optim.precision",
    "RecomputationMode": "options",
    "ReductionMethod": "options",
    "Session": "session",
    "check_portable": "portability",
    "cross_replica_mean": "collectives",
    "cross_replica_sum": "collectives",
    "join_cluster": "cluster",
    "kernels_of": "session",
    "pipeline": "pipeline",
    "recomputation_checkpoint": "markers",
    "replica_index": "collectives",
}
__all__ = sorted(_HOMES)

# TensorFlow reads this once, as it loads, and leaves its fastest CPU kernels off on many processors without it.
if "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Without this the first session of a process fixes the threads inside kernels for all later ones.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")


class _LazyModule(types.ModuleType):
    """Python 3.6 has no module-level `__getattr__`."""

    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'pipestages' has no attribute {name!r}")
        return getattr(importlib.import_module("pipestages." + _HOMES[name]), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `pipeline` must not hide the function `pipeline`.
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> List[str]:
        return __all__


sys.modules[__name__].__class__ = _LazyModule
