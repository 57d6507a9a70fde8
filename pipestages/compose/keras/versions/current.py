"""The two versions of Keras that run on current TensorFlow."""

import contextlib
import importlib
import inspect
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Sequence

import numpy as np

from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1, nest, tf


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
        self._losses: Dict[str, Any] = {}  # by name, the means over examples that Keras does not keep itself

    def is_functional(self, model: Any) -> bool:
        return hasattr(model, "_nodes_by_depth")

    def inputs(self, model: Any) -> Any:
        """A functional model's symbolic inputs, nested as the user gave them."""
        return model._inputs_struct

    def outputs(self, model: Any) -> Any:
        outputs = model._outputs_struct
        return outputs[0] if isinstance(outputs, (list, tuple)) and len(outputs) == 1 else outputs

    def input_name(self, symbol: Any) -> str:
        return symbol._keras_history[0].name

    def build(self, model: Any, spec: tf.TensorSpec) -> None:
        """Give weights to a Sequential model that was not told its input's shape."""
        if not model.built:
            model.build(tuple(spec.shape.as_list()))

    def nodes(self, model: Any) -> List[Node]:
        """In the order in which Keras runs them."""
        nodes = [node for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for node in level]
        return [node for node in map(self._node, nodes) if not isinstance(node.layer, self.api.layers.InputLayer)]

    def _node(self, node: Any) -> Node:
        return Node(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)

    def call_as(self, model: Any, training: bool, function: Callable[[], None]) -> None:
        """Run `function` as if it were the model's `call`, so that layers see the flag and keep their losses."""

        class Caller(self.api.layers.Layer):  # type: ignore[name-defined]
            def call(self, unused: Any, training: Any = None) -> Any:
                function()
                return unused

        model._clear_losses()
        Caller(name="model")(tf.zeros([]), training=training)

    @contextlib.contextmanager
    def leaving_no_trace(self, model: Any) -> Iterator[None]:
        """Keep the tensors that are made inside from staying in the model, where Keras would later trip on them."""
        try:
            yield
        finally:
            model._clear_losses()

    def check_supported(self, model: Any, method: str) -> None:
        if not (IS_TF1 or tf.executing_eagerly()):
            raise UserError(f"Make the Keras model and call {method}() eagerly, outside any tf.Graph or tf.function.")
        step = {"fit": "train_step", "evaluate": "test_step", "predict": "predict_step"}[method]
        if getattr(type(model), step, None) is not getattr(self.api.Model, step, None):
            raise UserError(f"{type(model).__name__} has a {step} of its own, which a pipeline cannot follow.")
        optimizer = type(getattr(model, "optimizer", None)).__name__
        if method == "fit" and ("LossScale" in optimizer or optimizer == "TFOptimizer"):
            raise UserError(
                f"{optimizer} cannot be pipelined. Compile with a plain Keras optimizer; for mixed "
                "precision, use set_pipelining_options(precision=...)."
            )

    def compilation(self, model: Any) -> Any:
        """An object that each `compile` replaces."""
        return getattr(model, "_compile_loss", None)

    def loss(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> tf.Tensor:
        """The compiled loss. This also updates the metrics."""
        loss = model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weights, training=training)
        examples, self._losses = tf.shape(nest.flatten(predicted)[0])[0], {}
        model._loss_tracker.update_state(loss, sample_weight=examples)
        # Keras weights each output's loss by the batch's static size, which is unknown here.
        for part in getattr(model._compile_loss, "metrics", ()):
            self._track(part.name, part.result(), examples)
            part.reset_state()
        model.compute_metrics(x, y, predicted, weights)
        return model.optimizer.scale_loss(loss) if training else loss

    def _track(self, name: str, loss: tf.Tensor, examples: tf.Tensor) -> None:
        with tf.init_scope():
            self._losses[name] = self.api.metrics.Mean(name)
        self._losses[name].update_state(loss, sample_weight=examples)

    def metric_results(self, model: Any) -> Dict[str, tf.Tensor]:
        return {**model.get_metrics_result(), **{name: mean.result() for name, mean in self._losses.items()}}

    def apply_gradients(self, model: Any, gradients: Sequence[tf.Tensor], weights: Sequence[Any]) -> None:
        model.optimizer.apply_gradients(list(zip(gradients, weights)))

    def optimizer_state(self, model: Any) -> List[Any]:
        state = getattr(getattr(model, "optimizer", None), "variables", [])
        return list(state() if callable(state) else state)

    def variable(self, weight: Any) -> tf.Variable:
        return weight if isinstance(weight, tf.Variable) else weight.value

    def read(self, values: Sequence[Any]) -> List[np.ndarray]:
        return [value.numpy() for value in values]

    def write(self, variables: Sequence[tf.Variable], values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(variables, values):
            variable.assign(value)

    def elements(self, dataset: Any) -> Iterator[Any]:
        return (nest.map_structure(np.asarray, element) for element in dataset)


class TfKeras(Keras):
    """Keras 2, as `tf-keras` or as the `keras` of TensorFlow 2.13 to 2.15."""

    def inputs(self, model: Any) -> Any:
        return model._nested_inputs

    def outputs(self, model: Any) -> Any:
        return model._nested_outputs

    def _node(self, node: Any) -> Node:
        return Node(node.layer, node.call_args, node.call_kwargs, node.outputs)

    def call_as(self, model: Any, training: bool, function: Callable[[], None]) -> None:
        model._clear_losses()
        context = self._call_context()
        flag = (
            {"training": training} if "call_context_args" in inspect.signature(context.enter).parameters else training
        )
        with context.enter(model, None, False, flag):
            function()

    def _call_context(self) -> Any:
        return importlib.import_module(f"{self.api.__name__}.src.engine.base_layer_utils").call_context()

    def compilation(self, model: Any) -> Any:
        return model.compiled_loss

    def loss(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> tf.Tensor:
        loss = model.compute_loss(x, y, predicted, weights)
        model.compute_metrics(x, y, predicted, weights)
        return loss

    def variable(self, weight: Any) -> tf.Variable:
        return weight
