"""Routing by name: a list of layers becomes computational stages that hand on only what is still needed."""

from typing import Any, Callable, Dict, FrozenSet, List, Mapping, Optional, Sequence, Tuple, Union

from pipestages.compose.allocation import record_stage, variable_names
from pipestages.compose.assignment import Assignment
from pipestages.compose.boundary import Boundary
from pipestages.compose.layers import Layer, Names, as_names, refuse_repeats
from pipestages.errors import UserError, suggest
from pipestages.tfcompat import nest

Values = Dict[str, Any]
Outputs = Union[Names, Mapping[str, str]]


class Network:
    """A model as a list of layers, not yet cut into stages.

    Calling it, as one would call a first stage, runs it unpipelined.

    Args:
        layers: in the order in which they run.
        outputs: what the last stage returns, with names in place of tensors: a name gives a tensor, a list of names
            a tuple, and a dict of names a dict.
        head: a function or layer that follows the last layer on its stage, usually for the loss and the metrics.
            Assignments do not mention it, so one assignment serves training, evaluation and prediction.
        inputs: names for the pipeline's `inputs`.
        fields: names for the members of a dataset element that is a tuple or a single tensor. A dict names its own.

    Example:
        >>> import tensorflow.compat.v1 as tf
        >>> from pipestages import compose
        >>> layers = compose.chain({"double": lambda x: 2 * x, "square": tf.square})
        >>> network = compose.Network(layers, "loss", lambda x, label: {"loss": x - label}, fields=["x", "label"])
        >>> first, second = network.stages(compose.Assignment.split_before(layers, ["square"]))
        >>> loss = second(*first(tf.constant(3.0), tf.constant(1.0)))
        >>> with tf.Session() as session:
        ...     print(session.run(loss))
        35.0
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        outputs: Outputs,
        head: Optional[Callable[..., Any]] = None,
        inputs: Names = (),
        fields: Names = (),
    ) -> None:
        self.layers = tuple(layers)
        outputs = tuple(outputs) if isinstance(outputs, list) else outputs
        self.outputs: Any = dict(outputs) if isinstance(outputs, Mapping) else outputs
        self.head = head if head is None or isinstance(head, Layer) else Layer("head", head)
        self.inputs = as_names(inputs)
        self.fields = as_names(fields)
        for layer in self.layers:
            if not isinstance(layer, Layer):
                raise UserError(f"A network is made of layers, not {type(layer).__name__}. Use Layer() or chain().")
        refuse_repeats((layer.name for layer in self.layers), "the layers")
        refuse_repeats(self.inputs + self.fields, "the inputs and fields")

    def __call__(self, *arguments: Any, **fields: Any) -> Any:
        """Run the whole network without a pipeline, and return its outputs.

        Args:
            *arguments: the values of `inputs`, and then those of `fields`.
            **fields: the members of a dataset element, by name.
        """
        return _Route(self, [list(self.layers)]).run(0, arguments, fields)

    def stages(self, assignment: Assignment) -> List[Callable[..., Any]]:
        """The computational stages. They add no ops and no scopes, so the graph does not depend on the cuts.

        Args:
            assignment: which layers form each stage.
        """
        route = _Route(self, assignment.group(self.layers), assignment)
        return [route.stage(index) for index in range(len(assignment.stages))]


class _Route:
    """A network cut into stages. They are called in order, and each records the layout of its outputs for the next."""

    def __init__(self, network: Network, groups: List[List[Layer]], assignment: Optional[Assignment] = None) -> None:
        self._network = network
        self._groups = groups[:-1] + [groups[-1] + ([network.head] if network.head else [])]
        self._assignment = assignment
        self._needed_after = _needed_after(self._groups, nest.flatten(network.outputs))
        self._boundaries: Dict[int, Boundary] = {}

    def stage(self, index: int) -> Callable[..., Any]:
        def stage(*arguments: Any, **fields: Any) -> Any:
            return self.run(index, arguments, fields)

        stage.__name__ = stage.__qualname__ = f"stage{index}"
        return stage

    def run(self, index: int, arguments: Sequence[Any], fields: Values) -> Any:
        if index == 0:
            values, dropped = self._first_values(arguments, fields), frozenset()  # type: Values, FrozenSet[str]
        else:
            values, dropped = self._boundaries[index - 1].unpack(arguments), self._boundaries[index - 1].dropped
        known_variables = variable_names()
        for layer in self._groups[index]:
            _require(layer.requires, values, dropped, f"Layer {layer.name!r} needs")
            values.update(layer(values))
        result, sent = self._finish(index, values, dropped)
        if self._assignment is not None:
            record_stage(self._assignment, index, known_variables, sent)
        return result

    def _finish(self, index: int, values: Values, dropped: FrozenSet[str]) -> Tuple[Any, Values]:
        """What the stage returns, and the same values by name."""
        sent = {name: value for name, value in values.items() if name in self._needed_after[index]}
        if index == len(self._groups) - 1:
            _require(nest.flatten(self._network.outputs), values, dropped, "The network's outputs include")
            return nest.map_structure(values.get, self._network.outputs), sent
        self._boundaries[index] = Boundary(index, sent, dropped | (set(values) - set(sent)))
        return Boundary.pack(sent), sent

    def _first_values(self, arguments: Sequence[Any], fields: Values) -> Values:
        network = self._network
        names = network.inputs + (() if fields else network.fields)
        if len(arguments) != len(names):
            raise UserError(
                f"The first stage got {len(arguments)} values by position, but the network names {len(names)}: "
                f"{list(names)}. Name each of the pipeline's inputs in `inputs`, and each member of a dataset's "
                "tuple in `fields`."
            )
        refuse_repeats(names + tuple(fields), "the inputs and the dataset's fields")
        return dict(zip(names, arguments), **fields)


def _needed_after(groups: Sequence[Sequence[Layer]], outputs: Sequence[str]) -> List[FrozenSet[str]]:
    """For each stage, the names that a later layer or the outputs may read before they are replaced."""
    needed, after = frozenset(outputs), []
    for group in reversed(groups):
        after.append(needed)
        for layer in reversed(group):
            needed = needed.difference(layer.writes).union(layer.reads)
    return after[::-1]


def _require(names: Sequence[str], values: Values, dropped: FrozenSet[str], who: str) -> None:
    for name in names:
        if name not in values:
            available = sorted(dropped.union(values))
            raise UserError(
                f"{who} {name!r}, which nothing provides.{suggest(name, available)} "
                f"Available at that point: {', '.join(available) or 'nothing'}."
            )
