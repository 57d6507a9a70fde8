"""Loss scaling, and the one decision for all stages and replicas on whether a step is sound."""

import copy
import math
from typing import Any, Iterable, List, Sequence, Union

from pipestages.core.collectives import CrossReplicaOptimizer
from pipestages.core.wrapper import GradientPairs, OptimizerWrapper
from pipestages.errors import UserError
from pipestages.optim import settings
from pipestages.optim.clipping import ClipByGlobalNorm
from pipestages.optim.gradients import (
    gradients_of,
    map_gradients,
    name_matches,
    optimizers_in,
    squared_norms,
    suited_to,
    times,
    wide,
    widened,
)
from pipestages.optim.lars import LARS
from pipestages.optim.moments import MomentOptimizer
from pipestages.optim.scalers import scaler_for
from pipestages.optim.scales import LossScale
from pipestages.tfcompat import tf

# With these, a larger gradient and a smaller rate do not make up for each other.
_NOT_LINEAR = (
    ClipByGlobalNorm,
    LARS,
    MomentOptimizer,
    tf.train.AdadeltaOptimizer,
    tf.train.AdagradDAOptimizer,
    tf.train.AdagradOptimizer,
    tf.train.AdamOptimizer,
    tf.train.FtrlOptimizer,
    tf.train.ProximalAdagradOptimizer,
    tf.train.RMSPropOptimizer,
)


class LossScaleOptimizer(OptimizerWrapper):
    """An optimizer wrapper that scales the loss, and checks and unscales the gradients once they are accumulated.

    Under a `DynamicScale` a step with a non-finite loss or gradient is skipped and counted. Under any other scale it
    raises `InvalidArgumentError` before a variable changes. All replicas must judge the same gradients, so a
    `CrossReplicaOptimizer` belongs outside this wrapper. One that is directly inside it acts as if it were outside.

    Args:
        optimizer: the optimizer that applies the unscaled gradients.
        scale: a number, a `ScaleByStep` or a `DynamicScale`.
        gradient_scale: a further factor on every gradient, such as 1/N to make a mean of a pipeline's sum.
        unscaled: parts of the names of variables whose custom gradient does not carry the loss scale.
        lr_scale: what the optimizer's rate has been divided by; that much of the scale is left on the gradients.

    Example:
        >>> from pipestages import optim
        >>> import tensorflow.compat.v1 as tf
        >>> weight = tf.get_variable("weight", initializer=[3.0, 4.0], use_resource=True)
        >>> optimizer = optim.LossScaleOptimizer(tf.train.GradientDescentOptimizer(0.5), optim.DynamicScale())
        >>> update = optimizer.minimize(tf.nn.l2_loss(weight))
        >>> with tf.Session() as session:
        ...     session.run(tf.global_variables_initializer())
        ...     session.run(update)
        ...     [round(value, 2) for value in session.run(weight).tolist()]
        [1.5, 2.0]
    """

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        scale: Union[float, LossScale] = 1.0,
        gradient_scale: float = 1.0,
        unscaled: Sequence[str] = (),
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(optimizer)
        self._gradient_scale = settings.positive("gradient_scale", gradient_scale)
        self._unscaled = settings.fragments(unscaled)
        self._lr_scale = settings.positive("lr_scale", lr_scale)
        if self._lr_scale != 1:
            _require_linear(optimizer, self._lr_scale)
        self.use_scale(scale)

    def use_scale(self, scale: Union[float, LossScale]) -> None:
        """Replace the scale, before any gradient is computed.

        Args:
            scale: a number, a `ScaleByStep` or a `DynamicScale`.
        """
        self._scaler = scaler_for(scale)
        self.scale = scale

    @property
    def fuses_clipping(self) -> bool:
        """Whether the optimizer inside clips in the same passes that check and unscale."""
        return isinstance(self.opt, ClipByGlobalNorm) and self.opt.fused and not self._unscaled

    @property
    def averages_first(self) -> bool:
        """Whether the optimizer inside is the mean over replicas, which can trade places with the unscaling."""
        return type(self.opt) is CrossReplicaOptimizer

    def compute_gradients(self, loss: tf.Tensor, *args: Any, **kwargs: Any) -> GradientPairs:
        # The update sees only the last micro-batch's loss, and an infinite loss can have finite gradients. A NaN
        # scale carries the news through the accumulators and the replicas' mean.
        loss = wide(loss)
        scale = tf.where(tf.reduce_all(tf.math.is_finite(loss)), self._scaler.value(), math.nan)
        return super().compute_gradients(times(loss, tf.stop_gradient(scale)), *args, **kwargs)

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        if self.averages_first:
            inner: Any = self.opt
            unscaler = copy.copy(self)
            unscaler.opt = inner.opt
            return CrossReplicaOptimizer(unscaler).apply_gradients(grads_and_vars, *args, **kwargs)
        pairs = widened(grads_and_vars)
        squares = squared_norms(pairs)
        factor = self._gradient_scale * self._lr_scale / self._scaler.value()

        def unscale(gradient: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
            return times(gradient, self._gradient_scale if name_matches(variable, self._unscaled) else factor)

        def update() -> tf.Operation:
            if self.fuses_clipping:
                return self.opt.apply_measured(pairs, tf.add_n(gradients_of(squares)), factor, *args, **kwargs)
            return self.opt.apply_gradients(suited_to(self.opt, map_gradients(unscale, pairs)), *args, **kwargs)

        return self._scaler.run(update, squares)

    def variables(self) -> List[tf.Variable]:
        return list(super().variables()) + [v for v in vars(self._scaler).values() if isinstance(v, tf.Variable)]


def _require_linear(optimizer: tf.train.Optimizer, lr_scale: float) -> None:
    for link in optimizers_in(optimizer):
        if isinstance(link, _NOT_LINEAR):
            raise UserError(
                f"lr_scale is {lr_scale:g}, but with {type(link).__name__} a loss scale does not cancel through "
                "the learning rate. Set lr_scale to 1, and it is taken off the gradients."
            )
