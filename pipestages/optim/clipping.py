"""Clipping by the norm of all gradients together (Pascanu et al. 2013, arXiv:1211.5063)."""

from typing import Any, Iterable, Union

from pipestages.core.wrapper import GradientPairs, OptimizerWrapper
from pipestages.optim import settings
from pipestages.optim.gradients import gradients_of, map_gradients, squared_norms, suited_to, times, widened
from pipestages.tfcompat import tf


class ClipByGlobalNorm(OptimizerWrapper):
    """An optimizer wrapper that shrinks the gradients until their joint norm is at most `max_norm`.

    It works on the accumulated gradients, so the norm spans every stage and counts a tied variable once.

    Args:
        optimizer: the optimizer that applies the clipped gradients.
        max_norm: the largest Euclidean norm of all gradients together.
        fused: directly inside a `LossScaleOptimizer`, share its passes over the gradients. One reduction then serves
            both the overflow check and the norm, and one product both unscales and clips: two passes, not four.

    Example:
        >>> from pipestages import optim
        >>> import tensorflow.compat.v1 as tf
        >>> weight = tf.get_variable("weight", initializer=[3.0, 4.0], use_resource=True)
        >>> optimizer = optim.ClipByGlobalNorm(tf.train.GradientDescentOptimizer(1.0), max_norm=1.0)
        >>> update = optimizer.minimize(tf.nn.l2_loss(weight))
        >>> with tf.Session() as session:
        ...     session.run(tf.global_variables_initializer())
        ...     session.run(update)
        ...     [round(value, 2) for value in session.run(weight).tolist()]
        [2.4, 3.2]
    """

    takes_wide_gradients = True

    def __init__(self, optimizer: tf.train.Optimizer, max_norm: float, fused: bool = True) -> None:
        super().__init__(optimizer)
        self._max_norm = settings.positive("max_norm", max_norm)
        self.fused = fused

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        pairs = widened(grads_and_vars)
        return self.apply_measured(pairs, tf.add_n(gradients_of(squared_norms(pairs))), 1.0, *args, **kwargs)

    def apply_measured(
        self, pairs: GradientPairs, squared_norm: tf.Tensor, factor: Union[float, tf.Tensor], *args: Any, **kwargs: Any
    ) -> tf.Operation:
        """Scale, clip and apply gradients whose norm is already known. `LossScaleOptimizer` calls this when fused.

        Args:
            pairs: the gradients, each with its variable.
            squared_norm: their joint squared norm, before scaling.
            factor: the number or tensor to scale them by.
            *args: for the inner optimizer's `apply_gradients`.
            **kwargs: likewise.
        """
        norm = factor * tf.sqrt(squared_norm)
        factor = factor * (self._max_norm / tf.maximum(norm, self._max_norm))
        clipped = map_gradients(lambda gradient, _: times(gradient, factor), pairs)
        return super().apply_gradients(suited_to(self.opt, clipped), *args, **kwargs)
