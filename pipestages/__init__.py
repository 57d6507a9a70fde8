"""Pipeline-parallel training for TensorFlow 1-style graphs.

The names below load on first use, so that schedules, configs and `pipestages --help` need no TensorFlow.
"""

import os
import sys
from typing import TYPE_CHECKING

from pipestages.base.exports import export_lazily

if TYPE_CHECKING:
    from pipestages.cluster import join_cluster
    from pipestages.core.collectives import CrossReplicaOptimizer, cross_replica_mean, cross_replica_sum, replica_index
    from pipestages.core.kernels import Kernels
    from pipestages.core.markers import recomputation_checkpoint
    from pipestages.core.options import (
        OptimizerFunctionOutput,
        OutfeedMode,
        PipelineStageOptions,
        RecomputationMode,
        ReductionMethod,
    )
    from pipestages.core.pipeline import pipeline
    from pipestages.core.queues import InfeedQueue, OutfeedQueue
    from pipestages.eager.step import PipelinedStep
    from pipestages.portability import check_portable
    from pipestages.precision import PrecisionPolicy
    from pipestages.schedule import PipelineSchedule
    from pipestages.session import Session, kernels_of

__version__ = "0.1.0"
__all__ = export_lazily(
    __name__,
    {
        "pipestages.cluster": "join_cluster",
        "pipestages.core.collectives": "CrossReplicaOptimizer cross_replica_mean cross_replica_sum replica_index",
        "pipestages.core.kernels": "Kernels",
        "pipestages.core.markers": "recomputation_checkpoint",
        "pipestages.core.options": (
            "OptimizerFunctionOutput OutfeedMode PipelineStageOptions RecomputationMode ReductionMethod"
        ),
        "pipestages.core.pipeline": "pipeline",
        "pipestages.core.queues": "InfeedQueue OutfeedQueue",
        "pipestages.eager.step": "PipelinedStep",
        "pipestages.portability": "check_portable",
        "pipestages.precision": "PrecisionPolicy",
        "pipestages.schedule": "PipelineSchedule",
        "pipestages.session": "Session kernels_of",
    },
)

# TensorFlow reads this once, as it loads, and leaves its fastest CPU kernels off on many processors without it.
if "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Without this the first session of a process fixes the threads inside kernels for all later ones.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
