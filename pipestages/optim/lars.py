"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg 2017, arXiv:1708.03888)."""

from typing import Any, Iterable, Sequence, Union

from pipestages.optim import settings
from pipestages.optim.gradients import map_gradients, name_matches, norm, times, trust_ratio, wide
from pipestages.tfcompat import tf


class LARS(tf.train.MomentumOptimizer):
    """Momentum with a trust ratio for each variable, for large batches.

    The update is `a = momentum * a + learning_rate * r * (g + weight_decay * w)` and then `w -= a`, where `r = eta *
    |w| / (|g| + weight_decay * |w| + epsilon)`.

    Args:
        learning_rate: a number or a scalar tensor.
        momentum: the decay of the velocity a.
        weight_decay: the factor on w that is added to the gradient g.
        eta: the trust coefficient.
        epsilon: is added to the denominator of r.
        exclude: variables whose names contain one of these have r = 1 and no decay.

    Example:
        >>> from pipestages import optim
        >>> import tensorflow.compat.v1 as tf
        >>> weight = tf.get_variable("weight", initializer=[3.0, 4.0], use_resource=True)
        >>> optimizer = optim.LARS(1.0, eta=0.1)
        >>> update = optimizer.minimize(tf.nn.l2_loss(weight))
        >>> with tf.Session() as session:
        ...     session.run(tf.global_variables_initializer())
        ...     session.run(update)
        ...     [round(value, 2) for value in session.run(weight).tolist()]
        [2.7, 3.6]
    """

    takes_wide_gradients = True

    def __init__(
        self,
        learning_rate: Union[float, tf.Tensor],
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        eta: float = 0.001,
        epsilon: float = 0.0,
        exclude: Sequence[str] = (),
    ) -> None:
        # The rate goes into the velocity, so TensorFlow's fused kernel does the rest with a rate of 1.
        super().__init__(1.0, settings.fraction("momentum", momentum), name="LARS")
        self._rate = learning_rate
        self._weight_decay = settings.non_negative("weight_decay", weight_decay)
        self._eta = settings.positive("eta", eta)
        self._epsilon = settings.non_negative("epsilon", epsilon)
        self._exclude = settings.fragments(exclude)

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        return super().apply_gradients(map_gradients(self._push, grads_and_vars), *args, **kwargs)

    def _push(self, gradient: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
        """What this step adds to the velocity."""
        weight, rate = wide(variable), tf.cast(self._rate, tf.float32)
        gradient = tf.cast(wide(gradient), weight.dtype)
        if not name_matches(variable, self._exclude):
            weight_norm, gradient_norm = norm(weight), norm(gradient)
            ratio = self._eta * weight_norm / (gradient_norm + self._weight_decay * weight_norm + self._epsilon)
            rate = times(trust_ratio(weight_norm, gradient_norm, ratio), rate)
            if self._weight_decay:
                gradient += self._weight_decay * weight
        return tf.cast(times(gradient, rate), variable.dtype.base_dtype)
