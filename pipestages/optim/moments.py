"""The base class of AdamW and LAMB: two moments for each variable, and a count of updates."""

import math
from typing import Any, Iterable, List, Sequence, Tuple, Union

import numpy as np

from pipestages.optim import settings
from pipestages.optim.gradients import map_gradients, name_matches, wide_dtype
from pipestages.tfcompat import tf


class MomentOptimizer(tf.train.Optimizer):
    """Keeps `<variable>/<prefix>_m`, `<variable>/<prefix>_v` and `<prefix>_step_counter`, never in half precision.

    Subclasses write `_apply_dense`. Sparse gradients are applied densely, as they are in a pipeline.
    """

    takes_wide_gradients = True

    def __init__(
        self,
        prefix: str,
        learning_rate: Union[float, tf.Tensor],
        betas: Tuple[float, float],
        epsilon: float,
        weight_decay: float,
        no_decay: Sequence[str],
    ) -> None:
        super().__init__(use_locking=False, name=type(self).__name__)
        self._prefix = prefix
        self._learning_rate = learning_rate
        # Kernels get the betas as float32. The corrections must undo the bias of those very numbers.
        self._beta1 = float(np.float32(settings.fraction("beta1", betas[0])))
        self._beta2 = float(np.float32(settings.fraction("beta2", betas[1])))
        self._epsilon = settings.positive("epsilon", epsilon)
        self._weight_decay = settings.non_negative("weight_decay", weight_decay)
        self._no_decay = settings.fragments(no_decay)

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        pairs = map_gradients(
            lambda g, variable: tf.cast(tf.convert_to_tensor(g), wide_dtype(variable)), grads_and_vars
        )
        return super().apply_gradients(pairs, *args, **kwargs)

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        with tf.get_default_graph().name_scope(None):  # checkpoint keys must not depend on the caller's scopes
            first = min(var_list, key=lambda variable: variable.name)
            self._counter = self._create_non_slot_variable(0.0, f"{self._prefix}_step_counter", colocate_with=first)
            for variable in var_list:
                for slot in ("m", "v"):
                    self._get_or_make_slot_with_initializer(
                        variable,
                        tf.zeros_initializer(),
                        variable.shape,
                        wide_dtype(variable),
                        slot,
                        f"{self._prefix}_{slot}",
                    )

    def _resource_apply_dense(self, grad: tf.Tensor, handle: tf.Variable) -> tf.Operation:
        return self._apply_dense(grad, handle)

    def _finish(self, update_ops: List[tf.Operation], name_scope: str) -> tf.Operation:
        with tf.control_dependencies(update_ops):
            return tf.group(self._counter.assign_add(1.0, read_value=False), name=name_scope)

    def _corrections(self, first_step: int) -> Tuple[tf.Tensor, tf.Tensor]:
        """1 - beta1^t and 1 - beta2^t for this update."""
        step = self._counter.read_value() + float(first_step)
        return _one_minus_power(self._beta1, step), _one_minus_power(self._beta2, step)

    def _decays(self, variable: tf.Variable) -> bool:
        return self._weight_decay > 0 and not name_matches(variable, self._no_decay)

    def _advance_moments(self, gradient: tf.Tensor, variable: tf.Variable) -> Tuple[tf.Tensor, tf.Tensor, tf.Operation]:
        """The new moments, and the op that stores them."""
        m_slot, v_slot = self.get_slot(variable, "m"), self.get_slot(variable, "v")
        m = self._beta1 * m_slot + (1 - self._beta1) * gradient
        v = self._beta2 * v_slot + (1 - self._beta2) * tf.square(gradient)
        return m, v, tf.group(m_slot.assign(m, read_value=False), v_slot.assign(v, read_value=False))


def subtract(variable: tf.Variable, change: tf.Tensor) -> tf.Operation:
    return variable.assign_sub(tf.cast(change, variable.dtype.base_dtype), read_value=False)


def _one_minus_power(beta: float, step: tf.Tensor) -> tf.Tensor:
    # Subtracting a power that is close to 1 would leave few correct digits.
    return -tf.math.expm1(step * math.log(beta)) if beta else tf.ones_like(step)
