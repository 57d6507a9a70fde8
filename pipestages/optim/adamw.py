"""Adam with decoupled weight decay (Loshchilov and Hutter 2019, arXiv:1711.05101)."""

from typing import Sequence, Union

from pipestages.base.values import whole_number
from pipestages.optim.gradients import times, wide
from pipestages.optim.moments import MomentOptimizer, subtract
from pipestages.tfcompat import tf


class AdamW(MomentOptimizer):
    """Adam with decoupled weight decay.

    The update is `w -= learning_rate * (m' / (sqrt(v') + epsilon) + weight_decay * w)`, where m' and v' are the
    debiased moments.

    Args:
        learning_rate: a number or a scalar tensor.
        beta1: the decay of m, the running mean of the gradients.
        beta2: the decay of v, the running mean of their squares.
        epsilon: keeps the denominator above 0.
        weight_decay: the share of each weight that an update removes, before the learning rate is applied.
        no_decay: variables whose names contain one of these are not decayed.
        debias: False uses the moments as they are.
        first_step: the t of the first update's corrections. Graphcore's BERT starts at 2.
        debias_decay: put the correction `sqrt(1 - beta2^t) / (1 - beta1^t)` on the rate, not on the moments, as
            Graphcore's BERT does. It then scales the decay too, and epsilon meets the uncorrected sqrt(v).
        fused: update both moments and the weight in one kernel. Only float32 resource variables have one.

    Example:
        >>> from pipestages import optim
        >>> import tensorflow.compat.v1 as tf
        >>> weight = tf.get_variable("weight", initializer=[3.0, 4.0], use_resource=True)
        >>> optimizer = optim.AdamW(0.1, weight_decay=0.5)
        >>> update = optimizer.minimize(tf.nn.l2_loss(weight))
        >>> with tf.Session() as session:
        ...     session.run(tf.global_variables_initializer())
        ...     session.run(update)
        ...     [round(value, 2) for value in session.run(weight).tolist()]
        [2.75, 3.7]
    """

    def __init__(
        self,
        learning_rate: Union[float, tf.Tensor],
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        no_decay: Sequence[str] = (),
        debias: bool = True,
        first_step: int = 1,
        debias_decay: bool = False,
        fused: bool = True,
    ) -> None:
        super().__init__("adam", learning_rate, (beta1, beta2), epsilon, weight_decay, no_decay)
        self._debias = debias
        self._first_step = whole_number("first_step", first_step, 1)
        self._debias_decay = debias_decay
        self.fused = fused

    def _prepare(self) -> None:
        """Reduce every variant to w -= step_size * m / (sqrt(v) + epsilon) + shrinkage * w."""
        rate = tf.cast(self._learning_rate, tf.float32)
        self._step_size, self._step_epsilon = rate, tf.constant(self._epsilon)
        if self._debias:
            first, second = self._corrections(self._first_step)
            self._step_size = rate * tf.sqrt(second) / first
            if not self._debias_decay:
                self._step_epsilon *= tf.sqrt(second)
        self._shrinkage = (self._step_size if self._debias_decay else rate) * self._weight_decay

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        if self.fused and hasattr(var, "handle") and var.dtype == tf.float32:
            return self._apply_fused(grad, var)
        m, v, store = self._advance_moments(grad, var)
        change = times(m, self._step_size) / (tf.sqrt(v) + tf.cast(self._step_epsilon, v.dtype))
        if self._decays(var):
            change += times(wide(var), self._shrinkage)
        return tf.group(store, subtract(var, change))

    def _apply_fused(self, gradient: tf.Tensor, variable: tf.Variable) -> tf.Operation:
        decay = [subtract(variable, self._shrinkage * variable)] if self._decays(variable) else []
        with tf.control_dependencies(decay):
            return tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=self.get_slot(variable, "m").handle,
                v=self.get_slot(variable, "v").handle,
                beta1_power=0.0,  # turns off the kernel's own correction
                beta2_power=0.0,
                lr=self._step_size,
                beta1=self._beta1,
                beta2=self._beta2,
                epsilon=self._step_epsilon,
                grad=gradient,
            )
