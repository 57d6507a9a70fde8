"""Every difference between the three versions of Keras, and every use of their private names."""

import contextlib

import importlib
import inspect
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Sequence

import numpy as np

from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1, is_tensor, nest, tf


class Node(NamedTuple):
    """One call of a layer in a functional model. Its arguments and outputs hold Keras' symbolic tensors."""

    layer: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    outputs: Any


class Keras:
    """Keras 3. The subclasses say where the older versions differ."""

    package = "keras"

    def __init__(self) -> None:
        self.api: Any = importlib.import_module(self.package)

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
        model._loss_tracker.update_state(loss, sample_weight=tf.shape(nest.flatten(predicted)[0])[0])
        model.compute_metrics(x, y, predicted, weights)
        return model.optimizer.scale_loss(loss) if training else loss

    def metric_results(self, model: Any) -> Dict[str, tf.Tensor]:
        return model.get_metrics_result()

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
    package = "tf_keras"
    _layer_utilities = "tf_keras.src.engine.base_layer_utils"

    def inputs(self, model: Any) -> Any:
        return model._nested_inputs

    def outputs(self, model: Any) -> Any:
        return model._nested_outputs

    def _node(self, node: Any) -> Node:
        return Node(node.layer, node.call_args, node.call_kwargs, node.outputs)

    def call_as(self, model: Any, training: bool, function: Callable[[], None]) -> None:
        model._clear_losses()
        context = importlib.import_module(self._layer_utilities).call_context()
        flag = (
            {"training": training} if "call_context_args" in inspect.signature(context.enter).parameters else training
        )
        with context.enter(model, None, False, flag):
            function()

    def compilation(self, model: Any) -> Any:
        return model.compiled_loss

    def loss(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> tf.Tensor:
        loss = model.compute_loss(x, y, predicted, weights)
        model.compute_metrics(x, y, predicted, weights)
        return loss

    def variable(self, weight: Any) -> tf.Variable:
        return weight


class Keras1(TfKeras):
    """`tf.keras` of TensorFlow 1.15, whose variables live in a graph and have their values in Keras' session."""

    package = "tensorflow.compat.v1.keras"
    _layer_utilities = "tensorflow.python.keras.engine.base_layer_utils"

    def __init__(self) -> None:
        self.api = tf.keras
        self._losses: Dict[str, Any] = {}

    def is_functional(self, model: Any) -> bool:
        return model._is_graph_network

    def build(self, model: Any, spec: tf.TensorSpec) -> None:
        if model.inputs:
            return
        model._set_inputs(self.api.Input(spec.shape.as_list()[1:], dtype=spec.dtype))
        if model.optimizer is not None:  # without inputs, `compile` has only noted its arguments
            weighted = model._compile_weighted_metrics
            model.compile(
                model.optimizer, model.loss, model._compile_metrics, model.loss_weights, weighted_metrics=weighted
            )

    def _node(self, node: Any) -> Node:
        # A nested model may have noted Keras' learning phase, a placeholder, as its flag.
        given = (node.arguments or {}).items()
        keywords = {key: value for key, value in given if not (key == "training" and is_tensor(value))}
        return Node(node.outbound_layer, [node.input_tensors], keywords, node.output_tensors)

    @contextlib.contextmanager
    def leaving_no_trace(self, model: Any) -> Iterator[None]:
        holders = [one for one in _with_sublayers([model, *model.metrics]) if isinstance(one, tf.keras.layers.Layer)]
        names = ("_updates", "_losses", "_call_result")
        saved = [(vars(one), name, vars(one)[name]) for one in holders for name in names if name in vars(one)]
        for attributes, name, value in saved:
            attributes[name] = [] if isinstance(value, list) else value
        try:
            yield
        finally:
            for attributes, name, value in saved:
                attributes[name] = value

    def compilation(self, model: Any) -> Any:
        return getattr(model, "loss_functions", None)

    def loss(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> tf.Tensor:
        outputs = nest.flatten(predicted)
        masks = [getattr(output, "_keras_mask", None) for output in outputs]
        targets = [_as_target(target, output) for target, output in zip(_per_output(model, y), outputs)]
        weights = _per_output(model, weights)
        terms, parts = list(model.losses), {}
        for end, target, output, weight, mask in zip(model._training_endpoints, targets, outputs, weights, masks):
            if end.loss_fn is not None:
                parts[end.loss_name()] = end.loss_fn(target, output, sample_weight=_masked(weight, mask))
                terms.append(end.loss_weight * parts[end.loss_name()])
        loss = tf.add_n([tf.reduce_sum(term) for term in terms])
        self._losses = {}
        for name, value in dict({"loss": loss}, **(parts if len(outputs) > 1 else {})).items():
            with tf.init_scope():
                self._losses[name] = self.api.metrics.Mean(name)
            self._losses[name].update_state(value, sample_weight=tf.shape(outputs[0])[0])
        model._handle_metrics(
            outputs, targets, model._prepare_skip_target_masks(), weights, masks,
            return_weighted_and_unweighted_metrics=True,
        )  # fmt: skip
        return loss

    def metric_results(self, model: Any) -> Dict[str, tf.Tensor]:
        return {metric.name: metric.result() for metric in [*self._losses.values(), *model.metrics]}

    def apply_gradients(self, model: Any, gradients: Sequence[tf.Tensor], weights: Sequence[Any]) -> None:
        optimizer = model.optimizer  # it clips where it differentiates, which here is the pipeline's work
        if hasattr(optimizer, "clipnorm"):
            gradients = [tf.clip_by_norm(gradient, optimizer.clipnorm) for gradient in gradients]
        if hasattr(optimizer, "clipvalue"):
            gradients = [tf.clip_by_value(one, -optimizer.clipvalue, optimizer.clipvalue) for one in gradients]
        super().apply_gradients(model, gradients, weights)

    def read(self, values: Sequence[Any]) -> List[np.ndarray]:
        return self.api.backend.batch_get_value(list(values))

    def write(self, variables: Sequence[tf.Variable], values: Sequence[np.ndarray]) -> None:
        self.api.backend.batch_set_value(list(zip(variables, values)))

    def elements(self, dataset: Any) -> Iterator[Any]:
        if tf.executing_eagerly():
            yield from super().elements(dataset)
            return
        iterator, session = tf.data.make_initializable_iterator(dataset), self.api.backend.get_session()
        element = iterator.get_next()
        session.run(iterator.initializer)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                yield session.run(element)


def keras_of(layer: Any) -> Keras:
    """The version of Keras that a layer or model comes from."""
    for kind in type(layer).__mro__:
        for prefix, version in (("keras.src.", Keras), ("tf_keras.", TfKeras), ("tensorflow.python.keras.", Keras1)):
            if kind.__module__.startswith(prefix):
                return version()
    raise UserError(f"Expected a Keras model, or a list of lists of Keras layers, but found {type(layer).__name__}.")


def _with_sublayers(layers: Sequence[Any]) -> List[Any]:
    found, pending = {}, list(layers)
    while pending:
        layer = pending.pop()
        if id(layer) not in found and hasattr(layer, "_layers"):
            found[id(layer)] = layer
            pending += layer._layers
    return list(found.values())


def _per_output(model: Any, values: Any) -> List[Any]:
    if values is None or isinstance(values, Mapping):
        return [(values or {}).get(name) for name in model.output_names]
    if len(nest.flatten(values)) != len(model.outputs):
        raise UserError(f"Give one array for each output of the model: {', '.join(model.output_names)}.")
    return nest.flatten(values)


def _as_target(target: Any, output: tf.Tensor) -> Any:
    return None if target is None else tf.cast(target[:, None] if target.shape.rank == 1 else target, output.dtype)


def _masked(weight: Any, mask: Any) -> Any:
    if mask is None:
        return weight
    mask = tf.cast(mask, tf.float32)
    return mask if weight is None else mask * (weight[:, None] if weight.shape.rank < mask.shape.rank else weight)


def generated_dataset(generator: Callable[[], Any], like: Sequence[tf.Tensor]) -> Any:
    if IS_TF1:
        return tf.data.Dataset.from_generator(generator, tuple(t.dtype for t in like), tuple(t.shape for t in like))
    signature = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in like)
    return tf.data.Dataset.from_generator(generator, output_signature=signature)


def function_graph(name: str) -> tf.Graph:
    """A graph that can use outside variables. Unlike `tf.function`, it adds no ops and traces nothing twice."""
    return importlib.import_module("tensorflow.python.framework.func_graph").FuncGraph(name)


def variables_used(graph: tf.Graph) -> List[tf.Variable]:
    """Those that a `function_graph` has read."""
    return list(graph._watched_variables)


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    """Tell TensorFlow what a variable's handle or a tensor list holds. The gradients of loops need that."""
    home = "custom_gradient" if IS_TF1 else "handle_data_util"
    importlib.import_module("tensorflow.python.ops." + home).copy_handle_data(source, target)


def gradient_function(op: tf.Operation) -> Callable[..., Any]:
    return importlib.import_module("tensorflow.python.framework.ops").get_gradient_function(op)
