"""Ops that join replicas. With one replica, or outside a pipeline, they change nothing."""

from typing import Any, Iterable, Optional

from pipestages.core.backends import load_backend
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import tf


def cross_replica_sum(x: Any, replica_group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    """The sum of `x` over all replicas, or over each group of that many consecutive ones. Its gradient is a sum too."""
    return load_backend().cross_replica_sum(x, replica_group_size, name)


def cross_replica_mean(x: Any, replica_group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    """Like `cross_replica_sum`, divided by the size of the group."""
    return load_backend().cross_replica_mean(x, replica_group_size, name)


def replica_index() -> tf.Tensor:
    """The number of the replica that runs this op, from 0, as an int32 scalar."""
    return load_backend().replica_index()


class CrossReplicaOptimizer(OptimizerWrapper):
    """Averages the accumulated gradients over the replicas, once per step, and hands them to `opt`."""

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        return load_backend().apply_across_replicas(self.opt, list(grads_and_vars), *args, **kwargs)
