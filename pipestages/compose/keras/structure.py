"""A Sequential or functional model as a list of layer calls."""

from collections import Counter
from typing import Any, Callable, ContextManager, Dict, List, Mapping, NamedTuple, Sequence, Tuple

from pipestages.compose.keras.versions import Keras, Node
from pipestages.errors import UserError
from pipestages.tfcompat import nest, tf


class Call(NamedTuple):
    """One use of a layer.

    Attributes:
        name: the layer's, with "#1", "#2" and so on for the later uses of a shared layer.
        sources: the names of the calls whose results it takes.
    """

    name: str
    use: int
    node: Node
    sources: Tuple[str, ...]


class Structure:
    """The calls of a model, in Keras' own order. A nested model is one call."""

    def __init__(self, keras: Keras, model: Any) -> None:
        self.keras, self.model = keras, model
        self._is_sequential = isinstance(model, keras.api.Sequential)
        if self._is_sequential:
            layers = self._chain()
            links = [object() for _ in range(len(layers) + 1)]
            nodes = [Node(layer, [links[index]], {}, links[index + 1]) for index, layer in enumerate(layers)]
            self._inputs, self._outputs = links[0], links[-1]
        elif isinstance(model, keras.api.Model) and keras.is_functional(model):
            nodes, self._inputs, self._outputs = keras.nodes(model), keras.inputs(model), keras.outputs(model)
        else:
            raise UserError(
                f"{type(model).__name__} is neither a Sequential nor a functional model, so Keras does not know how "
                "its layers connect. Call them on a keras.Input, and make a keras.Model of the result."
            )
        if not nodes:
            raise UserError(f"The model {model.name!r} has no layers.")
        self.calls = _calls(nodes)

    def build(self, x: Any) -> None:
        """Make sure that the model has its weights, for inputs like `x`."""
        if self._is_sequential:
            if list(map(id, self._chain())) != [id(call.node.layer) for call in self.calls]:
                raise UserError(f"The layers of {self.model.name!r} have changed. Make a new PipelinedModel of it.")
            self.keras.build(self.model, nest.flatten(x)[0])

    def run(self, x: Any, training: bool, section: Callable[[str], ContextManager[None]]) -> Any:
        """What the model returns for `x`. Each call runs inside `section(its name)`."""
        values: Dict[int, Any] = {}

        def fill(symbols: Any) -> Any:
            if not any(id(leaf) in values for leaf in nest.flatten(symbols)):
                return symbols
            return nest.map_structure(lambda leaf: values.get(id(leaf), leaf), symbols)

        def run_calls() -> None:
            for call in self.calls:
                with section(call.name):
                    values.update({} if values else self._bind(x))
                    keywords = {key: fill(value) for key, value in call.node.keywords.items()}
                    result = call.node.layer(*map(fill, call.node.arguments), **keywords)
                results = [result] if self._is_sequential else nest.flatten(result)
                values.update(zip(map(id, nest.flatten(call.node.outputs)), results))

        self._bind(x)  # Only to check `x`: inside the call, Keras would bury the message in one of its own.
        self.keras.call_as(self.model, training, run_calls)
        return fill(self._outputs)

    def _chain(self) -> List[Any]:
        return [layer for layer in self.model.layers if not isinstance(layer, self.keras.api.layers.InputLayer)]

    def _bind(self, x: Any) -> Dict[int, Any]:
        symbols = getattr(self.model, "inputs", None)
        if not symbols:
            return {id(self._inputs): x}
        names = [self.keras.input_name(symbol) for symbol in symbols]
        if isinstance(self._inputs, Mapping):
            names = sorted(self._inputs)
        given = [x[name] for name in names if name in x] if isinstance(x, Mapping) else nest.flatten(x)
        if len(given) != len(names):
            found = ", ".join(map(str, x)) if isinstance(x, Mapping) else f"{len(given)} arrays"
            raise UserError(f"The model's inputs are {', '.join(names)}, but the data has {found}.")
        tensors = [_conformed(*match) for match in zip(names, symbols, given)]
        return dict(zip(map(id, nest.flatten(self._inputs)), tensors))


def _conformed(name: str, symbol: Any, tensor: tf.Tensor) -> tf.Tensor:
    expected = tf.TensorShape(symbol.shape)[1:]
    if tensor.shape.rank == expected.rank and expected.as_list()[-1] == 1:
        tensor = tensor[..., None]
    if not expected.is_compatible_with(tensor.shape[1:]):
        raise UserError(f"The input {name!r} takes examples of shape {expected}, but the data has {tensor.shape[1:]}.")
    return tf.cast(tensor, symbol.dtype)


def _calls(nodes: Sequence[Node]) -> List[Call]:
    calls: List[Call] = []
    uses: Dict[str, int] = Counter()
    makers: Dict[int, str] = {}
    for node in nodes:
        use = uses[node.layer.name]
        uses[node.layer.name] += 1
        taken = nest.flatten([list(node.arguments), dict(node.keywords)])
        sources = tuple(makers[id(leaf)] for leaf in taken if id(leaf) in makers)
        calls.append(Call(node.layer.name + (f"#{use}" if use else ""), use, node, sources))
        makers.update((id(output), calls[-1].name) for output in nest.flatten(node.outputs))
    return calls
