"""The Keras that is part of TensorFlow 1.15.

Its loops hand their step function a list: of arrays, which here hold a whole step, or of a dataset's tensors.
"""

import contextlib
import functools
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Mapping, Optional, Sequence

import numpy as np

from pipestages.base.overriding import attributes
from pipestages.compose.keras.driving import Steps
from pipestages.compose.keras.versions.current import Node, TfKeras
from pipestages.eager.batches import Batch
from pipestages.eager.programs import Programs
from pipestages.errors import UserError
from pipestages.tfcompat import is_tensor, nest, tf


class Keras1(TfKeras):
    """`tf.keras` of TensorFlow 1.15, whose variables live in a graph and have their values in Keras' session."""

    _loss: float
    _examples: int

    def __init__(self) -> None:
        self.api = tf.keras
        self._ops: Dict[Any, Any] = {}  # each program's call in Keras' graph
        self._size = 0  # of a micro-batch, where the data is arrays

    def is_functional(self, model: Any) -> bool:
        return model._is_graph_network

    def children(self, layer: Any) -> List[Any]:
        found: List[Any] = []
        for one in layer._layers:  # which also has the lists and dicts that hold layers
            is_layer = isinstance(one, tf.keras.layers.Layer)
            found += [one] if is_layer else getattr(one, "layers", [])
        return list({id(one): one for one in found if not isinstance(one, tf.keras.metrics.Metric)}.values())

    def _node(self, node: Any) -> Node:
        return Node(node.outbound_layer, [node.input_tensors], node.arguments or {}, node.output_tensors)

    def compilation(self, model: Any) -> Any:
        return getattr(model, "loss_functions", None)

    def check_supported(self, model: Any) -> None:
        if tf.executing_eagerly():
            raise UserError("On TensorFlow 1.15, Keras models are pipelined in a graph. Leave eager execution off.")
        if model._distribution_strategy:
            raise UserError("A pipeline does not run under a tf.distribute strategy. Use its option `replicas`.")
        if type(getattr(model, "optimizer", None)).__name__ == "TFOptimizer":
            raise UserError("A tf.train optimizer cannot be pipelined in Keras. Compile with a Keras optimizer.")

    def call(self, model: Any, x: Any, training: bool) -> Any:
        nested = getattr(model, "_nested_inputs", None)
        x = nest.pack_sequence_as(nested, x) if isinstance(nested, Mapping) else x[0] if len(x) == 1 else x
        return model(x, training=training)

    def loss(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> Optional[tf.Tensor]:
        terms, examples = list(model.losses), tf.shape(x[0])[0]
        for end, target, output, weight, mask in zip(
            model._training_endpoints, *_per_output(model, y, predicted, weights)
        ):
            if end.loss_fn is not None:
                loss = end.loss_fn(target, output, sample_weight=_masked(weight, mask))
                terms.append(end.loss_weight * loss)
                if end.output_loss_metric is not None:
                    end.output_loss_metric.update_state(loss, examples)
        return tf.add_n([tf.reduce_sum(term) for term in terms]) if terms else None

    def logs(self, model: Any, x: Any, y: Any, predicted: Any, weights: Any) -> Any:
        targets, outputs, weights, masks = _per_output(model, y, predicted, weights)
        model._handle_metrics(
            outputs, targets, model._prepare_skip_target_masks(), weights, masks,
            return_weighted_and_unweighted_metrics=True,
        )  # fmt: skip
        return [metric.result() for metric in model._get_training_eval_metrics()]

    @contextlib.contextmanager
    def leaving_no_trace(self, model: Any) -> Iterator[None]:
        holders = _with_sublayers([model, *model._get_training_eval_metrics()])
        with contextlib.ExitStack() as scopes:
            for holder in (one for one in holders if isinstance(one, tf.keras.layers.Layer)):
                kept = {"_call_result": vars(holder)["_call_result"]} if "_call_result" in vars(holder) else {}
                scopes.enter_context(attributes(holder, _updates=[], _losses=[], **kept))
            yield

    def unpacked(self, element: Any) -> Any:
        return element

    def as_tensors(self, whole: Any) -> Any:
        return whole

    def step(self, model: Any, mode: str, programs: Programs, batch: Batch) -> Any:
        program = programs.program(batch)
        if program not in self._ops:
            arguments = [tf.placeholder(like.dtype) for like in program.fields.arguments]
            result = program(*arguments)
            self._ops[program] = arguments, nest.flatten(result.outputs) or [result.loss, *result.summary]
        arguments, results = self._ops[program]
        values = self.api.backend.get_session().run(results, dict(zip(arguments, batch.arguments)))
        if mode != "predict":
            examples = batch.shapes[0][:, 0].sum()
            values[0] /= batch.layout.count if programs.options.sums else 1
            self._loss, self._examples = self._loss + values[0] * examples, self._examples + examples
        return values

    def repeats(self, model: Any) -> int:
        return 1

    def driven_by(self, model: Any, steps: Mapping[str, Steps]) -> ContextManager[None]:
        functions = {mode: functools.partial(self._drive, model, mode, own) for mode, own in steps.items()}
        return self._with_functions(model, functions)

    def on_one_batch(self, model: Any, mode: str, function: Callable[[Any], Any]) -> ContextManager[None]:
        return self._with_functions(model, {mode: lambda values: function(_parts(model, mode, values))})

    def loop_arguments(self, model: Any, arguments: Dict[str, Any], steps: Mapping[str, Steps]) -> Dict[str, Any]:
        x, size = arguments["x"], next(iter(steps.values())).size
        arguments = dict(arguments, verbose=1 if arguments["verbose"] == "auto" else arguments["verbose"])
        if hasattr(x, "element_spec"):
            return arguments
        if not all(hasattr(part, "shape") or np.isscalar(part) for part in nest.flatten(x)):
            raise UserError("On TensorFlow 1.15 the data must be arrays or a dataset. Use Dataset.from_generator().")
        self._size, steps_name = arguments["batch_size"] or 32, "steps_per_epoch" if "train" in steps else "steps"
        if arguments[steps_name] is None:
            return dict(arguments, batch_size=self._size * size)
        parts = tuple(part for part in (x, arguments.get("y"), arguments.get("sample_weight")) if part is not None)
        dataset = tf.data.Dataset.from_tensor_slices(tuple(tuple(p) if isinstance(p, list) else p for p in parts))
        dataset = dataset.shuffle(len(nest.flatten(x)[0])) if arguments.get("shuffle") else dataset
        cleared = dict.fromkeys({"y", "sample_weight", "batch_size"} & set(arguments))
        return dict(arguments, x=dataset.batch(self._size).repeat(), **cleared)

    def callback_list(self, model: Any, callbacks: Any, params: Dict[str, Any], trains: bool) -> Any:
        from tensorflow.python.keras.callbacks import CallbackList

        made = CallbackList(list(callbacks or ()))
        made.set_model(model)
        made.set_params(params)
        return made

    def history(self, model: Any, callbacks: Any) -> Any:
        return model.history

    def read(self, values: Sequence[Any]) -> List[Any]:
        return self.api.backend.batch_get_value(list(values))

    def _with_functions(self, model: Any, functions: Mapping[str, Callable[..., Any]]) -> ContextManager[None]:
        reset = model.reset_metrics

        def reset_metrics() -> None:
            self._loss = self._examples = self._calls = self._reported = 0
            reset()

        self._loss = self._examples = self._calls = self._reported = 0
        members = {}
        for mode, function in functions.items():  # a model that was not built yet is compiled again in between
            install = functools.partial(vars(model).update, {f"{mode}_function": function})
            members.update({f"{mode}_function": function, f"_make_{mode}_function": install})
        return attributes(model, **members, reset_metrics=reset_metrics)

    def _drive(self, model: Any, mode: str, steps: Steps, values: List[Any]) -> Any:
        if not any(map(is_tensor, values)):
            whole, size = _parts(model, mode, values), self._size or 32
            starts = range(0, len(whole[0][0]), size)
            return steps.of(
                [nest.map_structure(lambda a, n=n: a if a is None else a[n : n + size], whole) for n in starts]
            )
        try:
            results = list(steps(self._elements(model, mode, values)))
        except StopIteration:
            raise tf.errors.OutOfRangeError(None, None, "The dataset has ended.") from None
        if mode != "predict":  # Keras averages over its calls, so the last of a step makes up for a short micro-batch
            self._calls += 1
            results[0] = results[0] if steps.ahead else self._calls * self._loss / self._examples - self._reported
            self._reported += results[0]
        return results

    def _elements(self, model: Any, mode: str, values: List[Any]) -> Iterator[Any]:
        tensors = {index: value for index, value in enumerate(values) if is_tensor(value)}
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                arrays = self.api.backend.get_session().run(tensors)
                yield _parts(model, mode, [arrays.get(index, value) for index, value in enumerate(values)])


def _parts(model: Any, mode: str, values: Sequence[Any]) -> Any:
    """(x, y, sample weights), each a list."""
    inputs, targets = model._feed_inputs, [] if mode == "predict" else model._feed_targets
    dtypes = [like.dtype.as_numpy_dtype for like in [*inputs, *targets]] + [tf.keras.backend.floatx()] * len(targets)
    arrays = [None if value is None else np.asarray(value, dtype) for value, dtype in zip(values, dtypes)]
    first, second = len(inputs), len(inputs) + len(targets)
    weights = [weight if weight is not None and weight.ndim else None for weight in arrays[second:]]
    return arrays[:first], arrays[first:second], weights + [None] * (len(targets) - len(weights))


def _per_output(model: Any, y: Sequence[Any], predicted: Any, weights: Sequence[Any]) -> Any:
    """The targets, outputs, sample weights and masks. The data has nothing for an output without a loss."""
    outputs, fed = nest.flatten(predicted), iter(zip(y, weights))
    pairs = [next(fed) if end.has_feedable_training_target() else (None, None) for end in model._training_endpoints]
    targets, weights = map(list, zip(*pairs))
    return targets, outputs, weights, [getattr(output, "_keras_mask", None) for output in outputs]


def _with_sublayers(layers: Sequence[Any]) -> List[Any]:
    found, pending = {}, list(layers)
    while pending:
        layer = pending.pop()
        if id(layer) not in found and hasattr(layer, "_layers"):
            found[id(layer)] = layer
            pending += layer._layers
    return list(found.values())


def _masked(weight: Any, mask: Any) -> Any:
    if mask is None:
        return weight
    mask = tf.cast(mask, tf.float32)
    return mask if weight is None else mask * (weight[:, None] if weight.shape.rank < mask.shape.rank else weight)
