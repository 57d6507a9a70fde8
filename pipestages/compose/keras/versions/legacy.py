"""The Keras that is part of TensorFlow 1.15."""

import contextlib
from typing import Any, Dict, Iterator, List, Mapping, Sequence

import numpy as np

from pipestages.compose.keras.versions.current import Node, TfKeras
from pipestages.errors import UserError
from pipestages.tfcompat import is_tensor, keras_call_context, nest, tf


class Keras1(TfKeras):
    """`tf.keras` of TensorFlow 1.15, whose variables live in a graph and have their values in Keras' session."""

    def __init__(self) -> None:
        self.api = tf.keras
        self._losses = {}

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

    def _call_context(self) -> Any:
        return keras_call_context()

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
            self._track(name, value, tf.shape(outputs[0])[0])
        model._handle_metrics(
            outputs, targets, model._prepare_skip_target_masks(), weights, masks,
            return_weighted_and_unweighted_metrics=True,
        )  # fmt: skip
        return loss

    def metric_results(self, model: Any) -> Dict[str, tf.Tensor]:
        return {metric.name: metric.result() for metric in [*self._losses.values(), *model.metrics]}

    def apply_gradients(self, model: Any, gradients: Sequence[tf.Tensor], weights: Sequence[Any]) -> None:
        gradients, weights = zip(*[pair for pair in zip(gradients, weights) if pair[0] is not None])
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
