"""`GradientAccumulationOptimizerV2` for a training loop in a `tf.function`."""

from typing import Any, Dict, Iterable, Optional

from tensorflow.python.ops import resource_variable_ops

from ipu_compat.tf2.steps import accumulator_dtype, dense
from pipestages.base.values import whole_number
from pipestages.core.options import ReductionMethod
from pipestages.tfcompat import tf


class GradientAccumulationOptimizerV2:
    """Gives `opt`, which may be Keras', the totals of every `num_mini_batches` calls. Offloading has no effect."""

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        offload_weight_update_variables: Optional[bool] = None,
        replicated_optimizer_state_sharding: bool = False,
        dtype: Any = None,
        reduction_method: Any = ReductionMethod.SUM,
        name: str = "GradientAccumulationOptimizerV2",
    ) -> None:
        self.opt, self._count, self._dtype = opt, whole_number("num_mini_batches", num_mini_batches, 1), dtype
        self._scale = 1 if ReductionMethod.parse(reduction_method) is ReductionMethod.SUM else 1 / self._count
        self._calls = _zeros([], tf.int64)
        self._totals: Dict[Any, tf.Variable] = {}

    def minimize(self, loss: Any, var_list: Any, tape: Any = None) -> tf.Operation:
        variables = list(var_list() if callable(var_list) else var_list)
        if callable(loss):
            with tf.GradientTape() as tape:
                loss = loss()
        gradients = tf.gradients(loss, variables) if tape is None else tape.gradient(loss, variables)
        return self.apply_gradients(zip(gradients, variables))

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        pairs = [pair for pair in dense(grads_and_vars) if pair[0] is not None]
        totals = [(self._total_of(variable), variable) for _, variable in pairs]
        for (gradient, _), (total, _) in zip(pairs, totals):
            total.assign_add(tf.cast(gradient, total.dtype) * self._scale)

        def update() -> None:
            self.opt.apply_gradients([(tf.cast(total, one.dtype), one) for total, one in totals], *args, **kwargs)
            for total, _ in totals:
                total.assign(tf.zeros_like(total))

        tf.cond(tf.equal(self._calls.assign_add(1) % self._count, 0), update, lambda: None)
        return tf.no_op()

    def _total_of(self, variable: tf.Variable) -> tf.Variable:
        if variable.ref() not in self._totals:
            self._totals[variable.ref()] = _zeros(variable.shape, accumulator_dtype(self._dtype, variable))
        return self._totals[variable.ref()]


def _zeros(shape: Any, dtype: tf.DType) -> tf.Variable:
    """Programs make this optimizer anew in each trace, so `tf.function` must not hear of its variables."""
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(tf.zeros(shape, dtype), trainable=False)
