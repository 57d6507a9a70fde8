"""A model's own `train_step`, `test_step` or `predict_step`, for the micro-batches of one update in turn."""

from typing import Any, List, Tuple

from ipu_compat.emulation.computation import computation
from ipu_compat.tf2.keras.extension import Layout
from ipu_compat.tf2.steps import accumulator_dtype, dense
from pipestages.base.overriding import attributes
from pipestages.compose.keras.tasks import Mode
from pipestages.tfcompat import nest, tf, with_autograph


class OwnStep:
    """As on an IPU, what the step gives the model's optimizer is added up, and applied after the last micro-batch."""

    def __init__(self, model: Any, mode: Mode, layout: Layout) -> None:
        self._model, self._mode, self._replicas = model, mode, layout.replicas
        self._scale = layout.accumulation.scale(layout.replicas)
        self._dtype = layout.accumulation.keywords.get("gradient_accumulation_dtype")
        self._variables: List[List[tf.Variable]] = []  # for each call of `apply_gradients`
        self._run, self._apply = tf.function(self._traced_step, reduce_retracing=True), tf.function(self._traced_apply)

    def __call__(self, taken: List[Any]) -> Any:
        results, totals = [], None
        with computation(self._replicas):
            for element in taken:
                result, gradients = self._run(element)
                results.append(result)
                totals = gradients if totals is None else nest.map_structure(tf.add, totals, gradients)
        if totals:
            with computation(1):
                self._apply(totals)
        if self._mode is Mode.PREDICT:
            return nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)
        return results[-1]

    def _traced_step(self, element: Any) -> Tuple[Any, List[List[tf.Tensor]]]:
        step = with_autograph(getattr(self._model, f"{self._mode.value}_step"))
        if self._mode is not Mode.FIT:
            return step(element), []
        calls: List[Any] = []

        def collect(grads_and_vars: Any, *args: Any, **kwargs: Any) -> tf.Operation:
            calls.append([pair for pair in dense(grads_and_vars) if pair[0] is not None])
            return tf.no_op()

        with attributes(self._model.optimizer, apply_gradients=collect):
            logs = step(element)
        self._variables = [[variable for _, variable in pairs] for pairs in calls]
        return logs, [[self._to_add(*pair) for pair in pairs] for pairs in calls]

    def _to_add(self, gradient: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
        return tf.cast(gradient, accumulator_dtype(self._dtype, variable)) * self._scale

    def _traced_apply(self, totals: List[List[tf.Tensor]]) -> None:
        for gradients, variables in zip(totals, self._variables):
            pairs = [(tf.cast(gradient, variable.dtype), variable) for gradient, variable in zip(gradients, variables)]
            self._model.optimizer.apply_gradients(pairs)
