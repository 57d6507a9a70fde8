"""The back end for stock TensorFlow: trace, partition, schedule, lower. See docs/architecture.md."""

from pipestages.engine.build import build_pipeline
from pipestages.engine.feeds import Infeed, Outfeed
from pipestages.engine.kernels.code_cache import use_code_cache
from pipestages.engine.marks import (
    apply_across_replicas,
    cross_replica_mean,
    cross_replica_sum,
    recomputation_checkpoint,
    replica_index,
)

use_code_cache()

__all__ = [
    "Infeed",
    "Outfeed",
    "apply_across_replicas",
    "build_pipeline",
    "cross_replica_mean",
    "cross_replica_sum",
    "recomputation_checkpoint",
    "replica_index",
]
