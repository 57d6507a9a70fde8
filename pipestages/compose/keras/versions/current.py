"""The two versions of Keras that run on current TensorFlow."""

import contextlib
import importlib
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence

from pipestages.base.overriding import attributes, overridden
from pipestages.compose.keras.driving import Steps
from pipestages.eager.batches import Batch, joined
from pipestages.eager.programs import Programs
from pipestages.errors import UserError
from pipestages.tfcompat import is_eager_outside, nest, tf


class Node(NamedTuple):
    """One call of a layer in a functional model. Its arguments and outputs hold Keras' symbolic tensors."""

    layer: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    outputs: Any


class Keras:
    """Keras 3. The subclasses say where the older versions differ."""

    def __init__(self, package: str) -> None:
        self.api: Any = importlib.import_module(package)

    # The model's structure

    def is_functional(self, model: Any) -> bool:
        return hasattr(model, "_nodes_by_depth")

    def children(self, layer: Any) -> List[Any]:
        if not isinstance(layer, self.api.layers.Layer):  # an operation, such as a sum
            return []
        return layer.layers if isinstance(layer, self.api.Model) else list(layer._flatten_layers(False, False))

    def nodes(self, model: Any) -> List[Node]:
        """In the order in which Keras runs them."""
        nodes = [node for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for node in level]
        return [node for node in map(self._node, nodes) if not isinstance(node.layer, self.api.layers.InputLayer)]

    def _node(self, node: Any) -> Node:
        return Node(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)

    def compilation(self, model: Any) -> Any:
        """An object that each `compile` replaces."""
        return getattr(model, "_loss_tracker", None)

    def check_supported(self, model: Any) -> None:
        if not (is_eager_outside() and tf.executing_eagerly()):
            raise UserError("Make the Keras model and call its methods eagerly, outside any tf.Graph or tf.function.")
        if not hasattr(model, "distribute_strategy"):
            raise UserError("Keras runs on another back end than TensorFlow. Set KERAS_BACKEND=tensorflow.")
        if tf.distribute.has_strategy() or model.distribute_strategy is not tf.distribute.get_strategy():
            raise UserError("A pipeline does not run under a tf.distribute strategy. Use its option `replicas`.")

    # What its own step does with a batch

    def call(self, model: Any, x: Any, training: bool) -> Any:
        return model(x, training=training) if model._call_has_training_arg else model(x)

    def loss(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> Optional[tf.Tensor]:
        examples = tf.shape(next(part for part in nest.flatten(x) if part is not None))[0]
        with _weighing_each_output(model._compile_loss, examples):
            loss = model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weights, training=training)
        model._loss_tracker.update_state(loss, sample_weight=examples)
        return loss

    def logs(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any) -> Any:
        """Update the metrics."""
        return model.compute_metrics(x, y, predicted, sample_weight=weights)

    @contextlib.contextmanager
    def leaving_no_trace(self, model: Any) -> Iterator[None]:
        """Keep the tensors that are made inside from staying in the model, where Keras would later trip on them."""
        try:
            yield
        finally:
            model._clear_losses()

    # Its loops

    def batch(self, model: Any, micro_batches: Sequence[Any]) -> Batch:
        return joined([self.unpacked(one) for one in micro_batches])

    def unpacked(self, element: Any) -> Any:
        """As (x, y, sample weights)."""
        parts = self.api.utils.unpack_x_y_sample_weight(element)
        return nest.map_structure(lambda part: None if isinstance(part, tf.experimental.Optional) else part, parts)

    def as_tensors(self, whole: Any) -> Any:
        """A batch as `train_on_batch` was given it."""
        return nest.map_structure(
            lambda part: tf.convert_to_tensor(part) if hasattr(part, "__array__") else part, whole
        )

    def step(self, model: Any, mode: str, programs: Programs, batch: Batch) -> Any:
        """Make one step, and return what Keras' loop expects of it."""
        result = programs(batch)
        return result.outputs if mode == "predict" else result.summary

    def repeats(self, model: Any) -> int:
        return getattr(model, "steps_per_execution", 1)

    def driven_by(self, model: Any, steps: Mapping[str, Steps]) -> ContextManager[None]:
        """Inside, the model's loops call these in place of their own step functions."""
        functions: Dict[str, Any] = {f"{mode}_function": own for mode, own in steps.items()}
        gathered = steps.get("predict")  # that loop reads the iterator itself
        if gathered:
            return attributes(
                model, predict_function=gathered.at_once, steps_per_execution=gathered.size * gathered.repeats
            )
        return attributes(model, **functions, steps_per_execution=1)

    def on_one_batch(self, model: Any, mode: str, function: Callable[[Any], Any]) -> ContextManager[None]:
        """Inside, `train_on_batch` and its like call `function` on (x, y, sample weights)."""
        return attributes(model, **{f"{mode}_function": lambda data: function(self.unpacked(next(iter(data))))})

    def validation_length(self, model: Any, given: Optional[int]) -> Optional[int]:
        """In micro-batches, while `fit` validates."""
        handler = getattr(model, "_eval_data_handler", None)  # Keras 2's, whose iterators may be endless
        return given if handler is None else handler.inferred_steps

    def loop_arguments(self, model: Any, arguments: Dict[str, Any], steps: Mapping[str, Steps]) -> Dict[str, Any]:
        """Those for `fit`, `evaluate` or `predict`. The user's list has the progress bar."""
        return dict(arguments, verbose=0)

    def callback_list(self, model: Any, callbacks: Any, params: Dict[str, Any], trains: bool) -> Any:
        return self.api.callbacks.CallbackList(callbacks, trains, params["verbose"] != 0, model, **params)

    def history(self, model: Any, callbacks: Any) -> Any:
        model.history = callbacks._history
        return model.history

    def read(self, values: Sequence[Any]) -> List[Any]:
        return [value.numpy() for value in values]


class TfKeras(Keras):
    """Keras 2, as `tf-keras` or as the `keras` of TensorFlow 2.13 to 2.15."""

    def _node(self, node: Any) -> Node:
        return Node(node.layer, node.call_args, node.call_kwargs, node.outputs)

    def compilation(self, model: Any) -> Any:
        return model.compiled_loss

    def call(self, model: Any, x: Any, training: bool) -> Any:
        return model(x, training=training)

    def loss(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> Optional[tf.Tensor]:
        return model.compute_loss(x, y, predicted, weights)

    def step(self, model: Any, mode: str, programs: Programs, batch: Batch) -> Any:
        result = super().step(model, mode, programs, batch)
        getattr(model, f"_{mode}_counter").assign_add(1, read_value=False)  # TensorBoard's steps
        return result

    def repeats(self, model: Any) -> int:
        return 1 if model._steps_per_execution is None else int(model._steps_per_execution)

    def driven_by(self, model: Any, steps: Mapping[str, Steps]) -> ContextManager[None]:
        size, resume = next(iter(steps.values())).size, model._maybe_load_initial_counters_from_ckpt

        def resumed(count: Optional[int], epoch: int) -> Any:
            epoch, step = resume(count and -(-count // size), epoch)  # a backup has counted steps
            return epoch, step * size

        functions = {f"{mode}_function": own for mode, own in steps.items()}
        return attributes(model, **functions, _steps_per_execution=None, _maybe_load_initial_counters_from_ckpt=resumed)

    def callback_list(self, model: Any, callbacks: Any, params: Dict[str, Any], trains: bool) -> Any:
        verbose = 1 if params["verbose"] == "auto" else params["verbose"]
        return super().callback_list(model, callbacks, dict(params, verbose=verbose), trains)


class _ByExamples(NamedTuple):
    mean: Any
    examples: tf.Tensor

    def update_state(self, value: tf.Tensor, sample_weight: Any) -> None:
        self.mean.update_state(value, sample_weight=self.examples)


def _weighing_each_output(compiled: Any, examples: tf.Tensor) -> ContextManager[Any]:
    """Keras weighs the loss that it logs for each output by the batch's static size, which is unknown here."""
    if compiled is None:
        return contextlib.ExitStack()
    return overridden(compiled, metrics=property(lambda self: [_ByExamples(one, examples) for one in self._metrics]))
