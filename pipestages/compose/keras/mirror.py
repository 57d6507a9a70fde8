"""Copies of a Keras model's variables in the graph that a pipeline runs in."""

import re
from typing import Any, Dict, List, Sequence, Tuple

import numpy as np

from pipestages.compose.keras.versions import Keras
from pipestages.tfcompat import tf


class Mirror:
    """Makes each copy on first use, so that it lands on the stage that needs it.

    Args:
        self_contained: the copies' initializers hold the present values. Otherwise the graph stays small, and only
            `assign` initialises them.
    """

    def __init__(self, keras: Keras, model: Any, self_contained: bool) -> None:
        self.keras, self._model = keras, model
        self._trainable = {key(keras.variable(weight)) for weight in model.trainable_weights}
        self._self_contained = self_contained
        self._values: Dict[int, np.ndarray] = {}

    def known(self) -> List[tf.Variable]:
        """The variables of the model, its optimizer and its metrics, which may grow as they are first used."""
        weights = [weight for holder in [self._model, *self._model.metrics] for weight in holder.variables]
        return [self.keras.variable(weight) for weight in weights + self.keras.optimizer_state(self._model)]

    def expect(self, variables: Sequence[tf.Variable]) -> None:
        """Call this outside the pipeline's graph, where the variables can still be read."""
        if self._self_contained:
            self._values.update(zip(map(key, variables), self.keras.read(variables)))

    def copy_of(self, variable: tf.Variable) -> tf.Variable:
        """The copy in the default graph."""
        copies = self._copies(tf.get_default_graph())
        if key(variable) not in copies:
            name = re.sub(r"[^\w./-]|^[^A-Za-z0-9]+", "", variable.name.rpartition(":")[0]) or "variable"
            trainable = key(variable) in self._trainable
            made = tf.Variable(lambda: self._initial(variable), trainable, name=name, use_resource=True)
            copies[key(variable)] = variable, made
        return copies[key(variable)][1]

    def originals(self, graph: tf.Graph) -> List[tf.Variable]:
        return [variable for variable, _ in self._copies(graph).values()]

    def fetch(self, session: tf.Session, variables: Sequence[tf.Variable]) -> List[np.ndarray]:
        return session.run([self._copies(session.graph)[key(variable)][1] for variable in variables])

    def assign(self, session: tf.Session, variables: Sequence[tf.Variable], values: Sequence[np.ndarray]) -> None:
        ops = [self._copies(session.graph)[key(variable)][1].initializer for variable in variables]
        session.run(ops, {op.inputs[1]: value for op, value in zip(ops, values)})

    def _initial(self, variable: tf.Variable) -> tf.Tensor:
        if self._self_contained:
            return tf.constant(self._values[key(variable)], variable.dtype)
        return tf.placeholder(variable.dtype, variable.shape)

    def _copies(self, graph: tf.Graph) -> Dict[int, Tuple[tf.Variable, tf.Variable]]:
        return kept_in(graph, self)


def key(variable: tf.Variable) -> int:
    """The same for every object that stands for one variable."""
    return id(variable.handle)


def kept_in(graph: tf.Graph, owner: object) -> Dict[Any, Any]:
    """A dict of `owner`'s that lives and dies with the graph."""
    if not graph.get_collection(owner):
        graph.add_to_collection(owner, {})
    return graph.get_collection(owner)[0]
