"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg 2017, arXiv:1708.03888)."""

from typing import Any, Iterable, Sequence

from pipestages.optim import settings
from pipestages.optim.gradients import map_gradients, name_matches, norm, times, trust_ratio, wide
from pipestages.tfcompat import tf


class LARS(tf.train.MomentumOptimizer):
    """a = momentum * a + learning_rate * r * (g + weight_decay * w), and then w -= a.

    r = eta * |w| / (|g| + weight_decay * |w| + epsilon). Variables whose names contain one of `exclude` have r = 1
    and no decay.
    """

    takes_wide_gradients = True

    def __init__(
        self,
        learning_rate: Any,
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
