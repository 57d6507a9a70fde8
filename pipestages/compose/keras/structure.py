"""A model's layers: the calls that Keras knows it to make, and the path to each layer at any depth."""

import re
from collections import Counter
from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

from pipestages.compose.keras.versions import Keras, Node
from pipestages.errors import UserError, suggest
from pipestages.tfcompat import nest

_LONGEST_PATH = 1000  # characters


class Call(NamedTuple):
    """One use of a layer.

    Attributes:
        name: the layer's path, with "#1", "#2" and so on for the later uses of a shared layer.
        sources: the names of the calls whose results it is known to take.
    """

    name: str
    layer: Any
    use: int
    sources: Tuple[str, ...] = ()


def call_name(path: str, use: int) -> str:
    return path + (f"#{use}" if use else "")


class Structure:
    def __init__(self, keras: Keras, model: Any) -> None:
        self.keras, self.model = keras, model
        if not isinstance(model, keras.api.Model):
            raise UserError(f"{type(model).__name__} is a layer, not a model. Put it in a keras.Sequential.")
        self.is_graph = isinstance(model, keras.api.Sequential) or keras.is_functional(model)

    @property
    def calls(self) -> List[Call]:
        """In Keras' own order, with a nested model as one. Of a subclassed model, only its layers are known."""
        if isinstance(self.model, self.keras.api.Sequential):
            layers = self._children(self.model)
            links = [object() for _ in range(len(layers) + 1)]
            return _calls([Node(layer, [links[n]], {}, links[n + 1]) for n, layer in enumerate(layers)])
        if self.is_graph:
            return _calls(self.keras.nodes(self.model))
        return [Call(layer.name, layer, 0) for layer in self._children(self.model)]

    def paths(self) -> Dict[int, Tuple[str, Any]]:
        """By its id, each layer's shortest path, and the layer."""
        found: Dict[int, Tuple[str, Any]] = {}
        level = [("", self.model)]
        while level:
            children = [(above + one.name, one) for above, layer in level for one in self._children(layer)]
            level = [(path + "/", one) for path, one in children if found.setdefault(id(one), (path, one))[0] == path]
        return found

    def find(self, text: str) -> Call:
        """The call at a path, each of whose parts is a layer's name, an attribute, or an index or key in one."""
        if not isinstance(text, str) or not 0 < len(text.strip()) <= _LONGEST_PATH:
            raise UserError(f"A cut is the path of a layer, such as 'backbone/block_3', not {text!r:.60}.")
        path, use = re.fullmatch(r"(.*?)(?:#([0-9]+))?", text.strip().strip("/"), re.DOTALL).groups()  # type: ignore
        known = dict(self.paths().values())
        found = known.get(path)
        if found is None:
            found = self.model
            for part in path.split("/"):
                found = self._part(found, part)
        if not isinstance(found, self.keras.api.layers.Layer) or found is self.model:
            endings = [one for one in known if one.endswith("/" + path.rpartition("/")[2])]
            hint = f" Did you mean {endings[0]!r}?" if endings else suggest(path, known)
            raise UserError(f"The model has no layer at {text!r}.{hint} Its own are: {', '.join(list(known)[:12])}.")
        return Call(text, found, int(use or 0))

    def _part(self, holder: Any, part: str) -> Any:
        if isinstance(holder, self.keras.api.layers.Layer):
            named = [layer for layer in self._children(holder) if layer.name == part]
            return named[0] if named else getattr(holder, part, None)
        if isinstance(holder, Sequence):
            return {str(index): item for index, item in enumerate(holder)}.get(part)
        return holder.get(part) if hasattr(holder, "keys") else None

    def _children(self, layer: Any) -> List[Any]:
        return [one for one in self.keras.children(layer) if not isinstance(one, self.keras.api.layers.InputLayer)]


def _calls(nodes: Sequence[Node]) -> List[Call]:
    calls: List[Call] = []
    uses: Dict[str, int] = Counter()
    makers: Dict[int, str] = {}
    for node in nodes:
        use = uses[node.layer.name]
        uses[node.layer.name] += 1
        taken = nest.flatten([list(node.arguments), dict(node.keywords)])
        sources = tuple(makers[id(leaf)] for leaf in taken if id(leaf) in makers)
        calls.append(Call(call_name(node.layer.name, use), node.layer, use, sources))
        makers.update((id(output), calls[-1].name) for output in nest.flatten(node.outputs))
    return calls
