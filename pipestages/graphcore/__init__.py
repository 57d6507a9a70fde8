"""The back end for Graphcore's TensorFlow, SDK 1.2 to 3.4. It has never run on an IPU; see docs/ipu.md."""

from pipestages.graphcore.build import build_pipeline
from pipestages.graphcore.feeds import Infeed, Outfeed
from pipestages.graphcore.ops import (
    apply_across_replicas,
    cross_replica_mean,
    cross_replica_sum,
    recomputation_checkpoint,
    replica_index,
    skip_step_if,
)
from pipestages.graphcore.system import configure, use_settings

# fmt: off
__all__ = [
    # `core.backends.Backend`
    "Infeed", "Outfeed", "apply_across_replicas", "build_pipeline", "cross_replica_mean", "cross_replica_sum",
    "recomputation_checkpoint", "replica_index", "skip_step_if",
    # the IPU system
    "configure", "use_settings",
]
