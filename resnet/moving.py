"""Batch norm's moving statistics, which advance once per step, toward the mean over its micro-batches and replicas.

A stage cannot write a variable on an IPU, and sees only one micro-batch anyway. So the moving statistics are trainable
variables, and each micro-batch reports its own statistics as their "gradient". The pipeline averages those like any
gradient, and `MovingStatistics` takes them out again before the real optimizer sees them.
"""

from typing import Any, Iterable, Sequence

from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import tf

NAMES = ("batch_norm/moving_mean", "batch_norm/moving_variance")


def report(x: tf.Tensor, moving: Sequence[tf.Variable], observed: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns `x`, such that any loss computed from it has `observed` as the gradients of `moving`."""

    @tf.custom_gradient
    def attach(x: tf.Tensor, *_: tf.Tensor) -> Any:
        return x, lambda upstream: (upstream, *observed)

    return attach(x, *(tf.convert_to_tensor(variable) for variable in moving))


class MovingStatistics(OptimizerWrapper):
    """Moves the moving statistics toward what was reported, and leaves all other variables to `optimizer`."""

    def __init__(self, optimizer: tf.train.Optimizer, decay: float) -> None:
        super().__init__(optimizer)
        self._decay = decay

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        updates, weights = [], []
        for gradient, variable in grads_and_vars:
            if gradient is not None and variable.op.name.endswith(NAMES):
                with tf.get_default_graph().colocate_with(variable):
                    updates.append(variable.assign_sub((1 - self._decay) * (variable - gradient), read_value=False))
            else:
                weights.append((gradient, variable))
        return tf.group(super().apply_gradients(weights, *args, **kwargs), *updates)
