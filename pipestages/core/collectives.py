"""Ops that join replicas. With one replica, or outside a pipeline, they change nothing."""

from typing import Any, Iterable, Optional

from pipestages.core.backends import load_backend
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import tf


def cross_replica_sum(x: tf.Tensor, replica_group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    """The sum of a tensor over the replicas. Its gradient is a sum too.

    It works in stages and optimizers, outside conditionals and loops. With one replica it changes nothing.

    Args:
        x: this replica's value. In a stage it needs a fixed shape.
        replica_group_size: sum within each group of this many consecutive replicas. None sums over all.
        name: a name for the op. None picks one.
    """
    return load_backend().cross_replica_sum(x, replica_group_size, name)


def cross_replica_mean(x: tf.Tensor, replica_group_size: Optional[int] = None, name: Optional[str] = None) -> tf.Tensor:
    """The mean of a tensor over the replicas: `cross_replica_sum`, divided by the size of the group.

    Args:
        x: this replica's value. In a stage it needs a fixed shape.
        replica_group_size: average within each group of this many consecutive replicas. None averages over all.
        name: a name for the op. None picks one.
    """
    return load_backend().cross_replica_mean(x, replica_group_size, name)


def replica_index() -> tf.Tensor:
    """The number of the replica that runs this op, from 0, as an int32 scalar."""
    return load_backend().replica_index()


class CrossReplicaOptimizer(OptimizerWrapper):
    """An optimizer wrapper that averages the accumulated gradients over the replicas, once per step.

    Make it the outermost wrapper: replicas that take turns then share one accumulator.

    Args:
        opt: the `tf.compat.v1.train.Optimizer` that applies the mean.
        name: the wrapper's name. None is that of its class.

    Example:
        >>> import pipestages as ps
        >>> import tensorflow.compat.v1 as tf
        >>> weight = tf.get_variable("weight", initializer=0.0, use_resource=True)
        >>> optimizer = ps.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(1.0))
        >>> infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices([2.0, 4.0]))  # one element for each replica
        >>> op = ps.pipeline(
        ...     [lambda x: x * weight], 1, infeed_queue=infeed, outfeed_queue=ps.OutfeedQueue(), replicas=2,
        ...     optimizer_function=lambda loss: ps.OptimizerFunctionOutput(optimizer, loss))
        >>> with ps.Session() as session:
        ...     _ = session.run([weight.initializer, infeed.initializer])
        ...     session.run(op)
        ...     print(session.run(weight))
        -3.0
    """

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        return load_backend().apply_across_replicas(self.opt, list(grads_and_vars), *args, **kwargs)
