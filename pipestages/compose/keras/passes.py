"""A Keras model in one mode, recorded, as a `Network` and an optimizer."""

import enum
import itertools
from typing import Any, Dict, Iterable, List, Sequence, Set

from pipestages.compose.assignment import Assignment
from pipestages.compose.keras.mirror import Mirror, key
from pipestages.compose.keras.recording import Recording, names
from pipestages.compose.keras.structure import Structure
from pipestages.compose.layers import Layer
from pipestages.compose.network import Network
from pipestages.compose.training import Training
from pipestages.core.options import ReductionMethod
from pipestages.tfcompat import nest, tf

_HEAD = "loss and metrics"


class Mode(enum.Enum):
    FIT = "fit"
    EVALUATE = "evaluate"
    PREDICT = "predict"


class Pass:
    """Records a micro-batch that is like `specs`, which is (x, y, sample weights). Make it where the model was made.

    Attributes:
        forward: the layers, then the loss and the metrics' updates.
        results: the metrics' values.
        update: what the optimizer does with the gradients.
    """

    def __init__(self, structure: Structure, mode: Mode, specs: Any, self_contained: bool = False) -> None:
        self._structure, self._keras, self._model = structure, structure.keras, structure.model
        self.mode, self._specs = mode, specs
        self.mirror = Mirror(self._keras, self._model, self_contained)
        with self._keras.leaving_no_trace(self._model):
            self.forward = Recording(self._forward, present(specs), self.mirror)
            self.results = Recording(self._results, [], self.mirror)
        used = {key(variable) for variable in self.forward.variables.values()}
        trained = self._model.trainable_weights if mode is Mode.FIT else []
        self._weights = list({id(w): w for w in trained if key(self._keras.variable(w)) in used}.values())
        self._reached = self._reach_the_loss() if self._weights else []
        gradients = [tf.TensorSpec(w.shape, w.dtype) for w in itertools.compress(self._weights, self._reached)]
        self.update = Recording(self._update, gradients, self.mirror)

    def _reach_the_loss(self) -> List[bool]:
        """Which weights have a gradient. The optimizer must get None for the others, or it might decay them."""
        with tf.Graph().as_default():
            fields = {tensor.name: tf.placeholder(tensor.dtype, tensor.shape) for tensor in self.forward.inputs}
            loss = self.forward.play(self.forward.ops, fields)[self.forward.outputs[0].name]
            return [gradient is not None for gradient in tf.gradients(loss, self._copies())]

    def _copies(self) -> List[tf.Variable]:
        return [self.mirror.copy_of(self._keras.variable(weight)) for weight in self._weights]

    def network(self, assignment: Assignment) -> Network:
        """Its layers are in the order of the assignment's stages."""
        forward, outputs = self.forward, nest.flatten(self.forward.outputs)
        numbered = [f"output {index}" for index in range(len(outputs))]
        results = numbered if self.mode is Mode.PREDICT else ["loss", "examples"]
        reads = {name: self._taken(ops) for name, ops in forward.sections.items()}
        crossing = {tensor for tensors in reads.values() for tensor in tensors}

        def layer(name: str) -> Layer:
            writes = {one: one for op in forward.sections[name] for one in names(op.outputs) if one in crossing}
            return self._layer(name, reads[name], dict(zip(results, names(outputs))) if name == _HEAD else writes)

        layers = [layer(name) for stage in assignment.stages for name in stage]
        return Network(layers, results, layer(_HEAD), fields=names(forward.inputs))

    def training(self, reduction: ReductionMethod) -> Training:
        weight = None if reduction is ReductionMethod.SUM else "examples"
        return Training(self._optimizer, learning_rate=None, loss_weight=weight)

    def _optimizer(self) -> tf.train.Optimizer:
        return _RecordedOptimizer(self.update, list(itertools.compress(self._copies(), self._reached)))

    def metrics(self) -> Dict[str, tf.Tensor]:
        tensors = self.results.play(self.results.ops, {})
        return {name: tensors[tensor.name] for name, tensor in self.results.outputs.items()}

    def _taken(self, ops: Sequence[tf.Operation]) -> List[str]:
        own: Set[tf.Operation] = set(ops)
        taken = [t for op in ops for t in op.inputs if t.op not in own and not self.forward.is_captured(t)]
        return list(dict.fromkeys(names(taken)))

    def _layer(self, name: str, reads: Sequence[str], writes: Dict[str, str]) -> Layer:
        def play(*values: tf.Tensor) -> Any:
            tensors = self.forward.play(self.forward.sections[name], dict(zip(reads, values)))
            return [tensors[tensor] for tensor in writes.values()] or {}

        return Layer(name, play, reads=reads, writes=list(writes))

    def _forward(self, recording: Recording, *inputs: tf.Tensor) -> Any:
        remaining, training = iter(inputs), self.mode is Mode.FIT
        x, y, weights = nest.map_structure(lambda spec: None if spec is None else next(remaining), self._specs)
        predicted = self._structure.run(x, training, recording.section)
        with recording.section(_HEAD):
            if self.mode is Mode.PREDICT:
                return nest.map_structure(tf.identity, predicted)
            loss = self._keras.loss(self._model, x, y, predicted, weights, training)
            return tf.identity(loss), tf.shape(nest.flatten(predicted)[0])[0]

    def _results(self, _: Recording) -> Dict[str, tf.Tensor]:
        results = {} if self.mode is Mode.PREDICT else self._keras.metric_results(self._model)
        return {name: tf.identity(value) for name, value in results.items()}

    def _update(self, _: Recording, *gradients: tf.Tensor) -> None:
        if gradients:
            given = iter(gradients)
            every = [next(given) if is_reached else None for is_reached in self._reached]
            self._keras.apply_gradients(self._model, every, self._weights)


def present(values: Any) -> List[Any]:
    return [value for value in nest.flatten(values) if value is not None]


class _RecordedOptimizer(tf.train.Optimizer):
    def __init__(self, update: Recording, variables: List[tf.Variable]) -> None:
        super().__init__(use_locking=False, name="keras")
        self._update, self._variables = update, variables

    def compute_gradients(self, loss: tf.Tensor) -> Any:
        return super().compute_gradients(loss, self._variables)

    def apply_gradients(self, grads_and_vars: Iterable[Any]) -> tf.Operation:
        gradients = [tf.cast(g, v.dtype) for g, v in grads_and_vars]
        self._update.play(self._update.ops, dict(zip(names(self._update.inputs), gradients)))
        return tf.group(self._update.copies(self._update.ops))
