"""The bytes that each layer stashes, sends and owns, read from its ops."""

from typing import Dict, Iterable, List, Mapping, Optional, Sequence, Set, Tuple

import numpy as np

from pipestages.graph import costs
from pipestages.planner.search.plans import LayerCost
from pipestages.tfcompat import tf

# These share their input's bytes.
VIEWS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "EnsureShape")


class Footprint:
    """The sizes of a model's layers.

    Args:
        layer_of: the position of the layer that made each forward op.
        varying: those of the ops whose values differ from one micro-batch to the next.
        shapes: the shapes that a run showed, by tensor name. Without one, an unknown dimension counts as 1.
    """

    def __init__(
        self,
        layer_of: Mapping[tf.Operation, int],
        varying: Set[tf.Operation],
        shapes: Optional[Mapping[str, Sequence[int]]] = None,
    ) -> None:
        self._layer_of, self._varying, self._shapes = layer_of, varying, shapes or {}
        self._users: Dict[tf.Operation, Set[int]] = {variable.op: set() for variable in tf.trainable_variables()}
        for op, layer in layer_of.items():
            for tensor in op.inputs:
                self._users.get(tensor.op, set()).add(layer)

    @property
    def ties(self) -> Tuple[Tuple[int, ...], ...]:
        return tuple(sorted({tuple(sorted(users)) for users in self._users.values() if len(users) > 1}))

    def size(self, tensor: tf.Tensor) -> int:
        return costs.size(tensor, None if tensor.shape.is_fully_defined() else self._shapes.get(tensor.name))

    def layers(
        self, names: Sequence[str], times: Sequence[Sequence[float]], stashed: Iterable[tf.Tensor], copies: float
    ) -> Tuple[LayerCost, ...]:
        """`times` are each layer's forward, backward and weight gradient.

        A weight and its optimizer state take `copies` of its size.
        """
        stash, state, parameters = ([0] * len(names) for _ in range(3))
        for tensor in {self._source(tensor) for tensor in stashed}:
            if tensor.op.type != "Placeholder":  # the micro-batch is the first layer's boundary
                stash[self._layer_of.get(tensor.op, 0)] += self.size(tensor)
        for variable in tf.trainable_variables():
            users, elements = sorted(self._users[variable.op]), variable.shape.num_elements() or 0
            for user in users:  # each has an accumulator of its own, and the first has the rest
                parameters[user] += elements * (user == users[0])
                state[user] += int(elements * variable.dtype.base_dtype.size * (1 + copies * (user == users[0])))
        forward, backward, weight_gradient = np.transpose(times).tolist()
        boundaries = self._boundaries(len(names))
        return tuple(map(LayerCost, names, forward, backward, stash, boundaries, state, parameters, weight_gradient))

    def _boundaries(self, count: int) -> List[int]:
        last_use: Dict[tf.Tensor, int] = {}
        for op in self._varying.intersection(self._layer_of):
            for tensor in map(self._source, op.inputs):
                last_use[tensor] = max(last_use.get(tensor, 0), self._layer_of[op])
        sizes = [0] * count
        for tensor, last in last_use.items():
            if tensor.op in self._varying:
                first = 0 if tensor.op.type == "Placeholder" else self._layer_of.get(tensor.op, 0) + 1
                sizes[first : last + 1] = [size + self.size(tensor) for size in sizes[first : last + 1]]
        return sizes

    @staticmethod
    def _source(tensor: tf.Tensor) -> tf.Tensor:
        while tensor.op.type in VIEWS:
            tensor = tensor.op.inputs[0]
        return tensor
