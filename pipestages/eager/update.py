"""Presents a Keras or TensorFlow optimizer, and the user's own variables, to the engine."""

from typing import Any, Iterable, List, Optional, Sequence

from pipestages.core.wrapper import GradientPairs
from pipestages.graph.storage import RawVariable
from pipestages.tfcompat import IS_TF1, nest, tf
from pipestages.tfcompat.tracing_graph import TracingGraph


class Update(tf.train.Optimizer):
    """Differentiates and applies as a `tf.function` with a tape would. Without an optimizer it keeps the gradients."""

    def __init__(self, graph: TracingGraph, variables: Sequence[Any], optimizer: Any, name: str) -> None:
        super().__init__(use_locking=False, name=name)
        self._graph, self._variables, self._optimizer = graph, variables, optimizer
        self.handles = [graph.capture(tensorflow_variable(variable).handle) for variable in variables]
        self._kept: List[Any] = []
        counts_traces = _is_new_nadam(optimizer)
        if counts_traces or not getattr(optimizer, "built", True):  # Keras 3 would trace its loss scale as a constant
            with graph.tracing(), tf.init_scope():
                optimizer.build(variables)
        if counts_traces:  # in Python, and a `tf.function` that makes its variables is traced twice
            optimizer._u_product_counter += len(variables)

    def compute_gradients(self, loss: tf.Tensor) -> GradientPairs:
        with self._graph.tracing():
            gradients = tf.gradients(_scaled(self._optimizer, loss), self.handles)
        return list(zip(gradients, map(self._graph.stand_in, self.handles)))

    def apply_gradients(self, grads_and_vars: Iterable[Any]) -> tf.Operation:
        gradients = [_as_type(gradient, variable.dtype) for gradient, variable in grads_and_vars]
        if self._optimizer is None:
            self._kept = [None if one is None else _Kept(one, self.get_name()) for one in gradients]
        else:
            with self._graph.tracing():
                _apply(self._optimizer, gradients, self._variables)
        return tf.no_op()

    def gradients(self) -> List[Any]:
        """After the pipeline, those that were kept."""
        return [None if kept is None else kept.take() for kept in self._kept]


class _Kept:
    """A gradient on its way out of the update. Unlike a queue, a variable does not copy it."""

    def __init__(self, gradient: Any, scope: str) -> None:
        self._like, self._device = gradient, gradient.device
        self._parts = [gradient.values, gradient.indices] if isinstance(gradient, tf.IndexedSlices) else [gradient]
        with tf.name_scope(scope + "_gradient"):
            self._variables = [RawVariable("kept", part.dtype, part.shape, part.device) for part in self._parts]
        for variable, part in zip(self._variables, self._parts):
            variable.assign(part)

    def take(self) -> Any:
        parts = []
        for variable, like in zip(self._variables, self._parts):
            value = variable.read()
            with tf.control_dependencies([value]):
                freed = tf.raw_ops.DestroyResourceOp(resource=variable.handle)
            with tf.control_dependencies([freed]):
                parts.append(tf.identity(value))
            parts[-1].set_shape(like.shape)
        if not isinstance(self._like, tf.IndexedSlices):
            return parts[0]
        return tf.IndexedSlices(*parts, tf.constant(tf.get_static_value(self._like.dense_shape)))


def tensorflow_variable(variable: Any) -> tf.Variable:
    """Keras 3 wraps its variables."""
    return variable if callable(variable.value) else variable.value


def _is_new_nadam(optimizer: Any) -> bool:
    is_keras_2 = hasattr(optimizer, "_update_step_xla")
    return is_keras_2 and type(optimizer).__name__ == "Nadam" and not hasattr(optimizer, "_u_product")


def _as_type(gradient: Any, dtype: tf.DType) -> Any:
    return gradient if gradient is None or gradient.dtype == dtype else tf.cast(gradient, dtype)


def _scaled(optimizer: Any, loss: tf.Tensor) -> tf.Tensor:
    scale = getattr(optimizer, "scale_loss", None) or getattr(optimizer, "get_scaled_loss", None)
    return scale(loss) if scale else loss


def _apply(optimizer: Any, gradients: List[Optional[Any]], variables: Sequence[Any]) -> None:
    if hasattr(optimizer, "get_unscaled_gradients"):  # Keras 3 unscales as it applies
        gradients = optimizer.get_unscaled_gradients(gradients)
    if isinstance(optimizer, tf.train.Optimizer):
        variables = nest.map_structure(tensorflow_variable, list(variables))
    elif IS_TF1:
        gradients = [None if gradient is None else _clipped(optimizer, gradient) for gradient in gradients]
    optimizer.apply_gradients(list(zip(gradients, variables)))


def _clipped(optimizer: Any, gradient: Any) -> Any:
    """The Keras of TensorFlow 1.15 clips where it differentiates, which here is the pipeline's work."""
    if hasattr(optimizer, "clipnorm"):
        gradient = tf.clip_by_norm(gradient, optimizer.clipnorm)
    if hasattr(optimizer, "clipvalue"):
        gradient = tf.clip_by_value(gradient, -optimizer.clipvalue, optimizer.clipvalue)
    return gradient
