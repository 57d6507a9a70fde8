"""A Keras model as a `compose.Network`, whose layers copy the model's traced ops into any graph."""

import itertools
from typing import Any, Dict, List, Sequence, Tuple

from pipestages import tfcompat
from pipestages.compose.keras.stages import Division
from pipestages.compose.keras.tasks import Mode, ModelTask
from pipestages.compose.keras.versions import Keras
from pipestages.compose.layers import Layer
from pipestages.compose.network import Network
from pipestages.eager.batches import Batch, filled
from pipestages.eager.calls import Loader
from pipestages.eager.tracing import follow_inputs
from pipestages.eager.update import tensorflow_variable
from pipestages.graph.effects import EffectFinder
from pipestages.graph.patterns import Pattern, Values
from pipestages.graph.walking import ancestors
from pipestages.tfcompat import nest, tf
from pipestages.tfcompat.tracing_graph import TracingGraph

_HEAD = "loss"
_numbers = itertools.count()


class TracedModel:
    """The model in training, and its loss, for data like `batch`. Make it where the model was made."""

    def __init__(self, keras: Keras, model: Any, division: Division, batch: Batch) -> None:
        task, self._graph = ModelTask(keras, model, division, Mode.FIT), TracingGraph("")
        self._names = [group[0] for group in division.groups]
        with self._graph.as_default(), keras.leaving_no_trace(model):
            self._fields = [tf.placeholder(spec.dtype, spec.shape, "field") for spec in batch.layout.specs]
            micro_batch = filled(batch.structure, self._fields)
            with self._graph.tracing():
                predicted = task.model(micro_batch)
                model_ops, moves = self._graph.get_operations(), task.moves()
                examples = tf.shape(nest.flatten(predicted)[0])[0]
                self._results = [tf.identity(task.head(micro_batch, predicted).loss), examples]
                self._backward = {op: _backward(op) for op in self._graph.get_operations() if _has_own_gradient(op)}
            self._sections = self._divide(model_ops, moves)
        loader = Loader(self._graph)
        self._values = dict(zip(loader.tensors, keras.read(loader.values())))
        self._trainable = {id(tensorflow_variable(weight).handle) for weight in model.trainable_weights}

    def network(self) -> Network:
        reads = [[t for t in pattern.arguments if t not in self._values] for pattern in map(Pattern, self._sections)]
        crossing = {tensor for tensors in reads for tensor in tensors}
        writes = [{t.name: t for op in ops for t in op.outputs if t in crossing} for ops in self._sections[:-1]]
        writes.append(dict(zip(("loss", "examples"), self._results)))
        *layers, head = map(self._layer, [*self._names, _HEAD], self._sections, reads, writes)
        return Network(layers, ["loss", "examples"], head, fields=[tensor.name for tensor in self._fields])

    def _divide(self, model_ops: List[tf.Operation], moves: Dict[tf.Operation, int]) -> List[List[tf.Operation]]:
        """Each layer's ops, and then the head's: those that the loss needs, and the model's own effects."""
        effects, outer = EffectFinder(self._graph).of, {inner.op for _, inner in self._graph.outer_tensors}
        roots = [tensor.op for tensor in self._results] + [op for op in model_ops if effects(op).must_run]
        roots += [tensor.op for _, pattern, _ in self._backward.values() for tensor in pattern.arguments]
        ops = ancestors(roots, lambda op: op.type == "Const" or not (op in outer or op.type == "Placeholder"))
        stages = follow_inputs(model_ops, moves)
        return [[op for op in ops if stages.get(op, len(self._names)) == n] for n in range(len(self._names) + 1)]

    def _layer(self, name: str, ops: List[tf.Operation], reads: Sequence[tf.Tensor], writes: Dict[str, Any]) -> Layer:
        pattern = Pattern(ops)

        def play(*given: tf.Tensor) -> Any:
            values = {tensor: _conformed(value, tensor) for tensor, value in zip(reads, given)}
            values.update((tensor, self._copy_of(tensor)) for tensor in pattern.arguments if tensor in self._values)
            pattern.play(values)
            for op in set(ops).intersection(self._backward):
                self._differentiate_alike(op, values)
            return [values[tensor] for tensor in writes.values()] or {}

        return Layer(name, play, reads=[tensor.name for tensor in reads], writes=list(writes))

    def _copy_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """Each graph makes its own on first use, so that a variable lands on the stage that needs it."""
        if not tf.get_collection(self):
            tf.add_to_collection(self, {})
        (copies,), value = tf.get_collection(self), self._values[tensor]
        if tensor.dtype != tf.resource:
            return tf.constant(value, tensor.dtype)
        if tensor not in copies:
            trainable = any(id(outer) in self._trainable for outer, one in self._graph.outer_tensors if one is tensor)
            copies[tensor] = tf.Variable(lambda: tf.constant(value), trainable, name=tensor.op.name, use_resource=True)
        return copies[tensor].handle

    def _differentiate_alike(self, op: tf.Operation, forward: Values) -> None:
        """The function of a `tf.custom_gradient`, such as swish's, holds traced tensors, so it is copied too."""
        arriving, pattern, leaving = self._backward[op]

        def backward(made: tf.Operation, *gradients: Any) -> List[Any]:
            given = [tf.zeros_like(output) if one is None else one for output, one in zip(made.outputs, gradients)]
            values = {**forward, **dict(zip(arriving, map(tf.convert_to_tensor, given)))}
            pattern.play(values)
            return [None if tensor is None else values[tensor] for tensor in leaving]

        name = f"KerasCustomGradient{next(_numbers)}"
        tf.RegisterGradient(name)(backward)
        tfcompat.set_attribute(forward[op.outputs[0]].op, "_gradient_op_type", tf.AttrValue(s=name.encode()))


def _conformed(value: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Keras converts the data before the model sees it."""
    if like.op.type != "Placeholder":
        return value
    return tf.cast(value[..., None] if value.shape.rank == like.shape.rank - 1 else value, like.dtype)


def _has_own_gradient(op: tf.Operation) -> bool:
    return op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr


def _backward(op: tf.Operation) -> Tuple[List[tf.Tensor], Pattern, List[Any]]:
    """Trace the gradient of `op`: its placeholders, its ops and its results."""
    arriving = [tf.placeholder(output.dtype, output.shape) for output in op.outputs]
    first = op.graph.version
    gradients = tfcompat.gradient_function(op)(op, *arriving)
    leaving = [None if one is None else tf.identity(tf.convert_to_tensor(one)) for one in gradients]
    return arriving, Pattern(op.graph.get_operations()[first:]), leaving
