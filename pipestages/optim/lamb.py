"""Layer-wise adaptive moments (You et al. 2020, arXiv:1904.00962)."""

from typing import Any, Mapping, Optional, Sequence, Union

from pipestages.base.values import whole_number
from pipestages.errors import UserError
from pipestages.optim import settings
from pipestages.optim.gradients import name_matches, norm, times, trust_ratio, wide
from pipestages.optim.moments import MomentOptimizer, subtract
from pipestages.tfcompat import tf


class LAMB(MomentOptimizer):
    """Adam with a trust ratio for each variable, for large batches.

    The update is `w -= learning_rate * r * u`, where `u = m' / (sqrt(v') + epsilon) + weight_decay * w` and `r = |w| /
    |u|`.

    Args:
        learning_rate: a number or a scalar tensor.
        beta1: the decay of m, the running mean of the gradients.
        beta2: the decay of v, the running mean of their squares.
        epsilon: keeps the denominator above 0.
        weight_decay: the factor on w in u.
        no_decay: variables whose names contain one of these are not decayed.
        no_adaptation: variables whose names contain one of these have r = 1.
        debias: False uses the moments as they are, in place of the debiased m' and v'.
        blocks: from a part of a name to a count. Such a variable is that many weights side by side on its last axis, as
            a fused query, key and value kernel is, and each gets its own r. None divides no variable.

    Example:
        >>> from pipestages import optim
        >>> import tensorflow.compat.v1 as tf
        >>> weight = tf.get_variable("weight", initializer=[3.0, 4.0], use_resource=True)
        >>> optimizer = optim.LAMB(0.1)
        >>> update = optimizer.minimize(tf.nn.l2_loss(weight))
        >>> with tf.Session() as session:
        ...     session.run(tf.global_variables_initializer())
        ...     session.run(update)
        ...     [round(value, 2) for value in session.run(weight).tolist()]
        [2.65, 3.65]
    """

    def __init__(
        self,
        learning_rate: Union[float, tf.Tensor],
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float = 0.0,
        no_decay: Sequence[str] = (),
        no_adaptation: Sequence[str] = (),
        debias: bool = True,
        blocks: Optional[Mapping[str, int]] = None,
    ) -> None:
        super().__init__("lamb", learning_rate, (beta1, beta2), epsilon, weight_decay, no_decay)
        self._no_adaptation = settings.fragments(no_adaptation)
        self._debias = debias
        self._blocks = {part: whole_number(f"blocks[{part!r}]", count, 1) for part, count in (blocks or {}).items()}

    def _prepare(self) -> None:
        self._rate = tf.cast(self._learning_rate, tf.float32)
        self._correction: Any = 1.0
        self._step_epsilon = tf.constant(self._epsilon)
        if self._debias:  # folded into two scalars, which saves a pass over each variable
            first, second = self._corrections(first_step=1)
            self._correction = tf.sqrt(second) / first
            self._step_epsilon *= tf.sqrt(second)

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        weight = wide(var)
        m, v, store = self._advance_moments(grad, var)
        update = times(m, self._correction) / (tf.sqrt(v) + tf.cast(self._step_epsilon, v.dtype))
        if self._decays(var):
            update += self._weight_decay * weight
        if name_matches(var, self._no_adaptation):
            return tf.group(store, subtract(var, times(update, self._rate)))
        count = self._block_count(var)
        if count == 1:
            return tf.group(store, subtract(var, self._adapted(weight, update)))
        changes = map(self._adapted, tf.split(weight, count, axis=-1), tf.split(update, count, axis=-1))
        return tf.group(store, subtract(var, tf.concat(list(changes), axis=-1)))

    def _adapted(self, weight: tf.Tensor, update: tf.Tensor) -> tf.Tensor:
        weight_norm, update_norm = norm(weight), norm(update)
        return update * times(trust_ratio(weight_norm, update_norm, weight_norm / update_norm), self._rate)

    def _block_count(self, variable: tf.Variable) -> int:
        count = next((count for part, count in self._blocks.items() if part in variable.name), 1)
        shape = variable.shape.as_list()
        if count > 1 and (not shape or shape[-1] % count):
            raise UserError(f"LAMB cannot cut the last axis of {variable.name}, of shape {shape}, into {count} blocks.")
        return count
