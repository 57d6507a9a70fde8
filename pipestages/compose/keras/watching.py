"""Notes which ops each call of a layer makes, while the model is called as a whole."""

import contextlib
from collections import Counter
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Set

from pipestages import tfcompat
from pipestages.base.overriding import overridden
from pipestages.tfcompat import tf


class LayerCall(NamedTuple):
    """
    Attributes:
        use: how often the layer had been called before.
        ops: the numbers of its ops in the graph.
        inner: the watched calls that it made.
    """

    layer: Any
    use: int
    ops: range
    inner: List[Any]


class Watch:
    """
    Attributes:
        calls: the outermost ones, in order.
        enclosed: the ids of layers that were called inside a conditional, a loop or a function.
    """

    def __init__(self) -> None:
        self.graph = tf.get_default_graph()
        self.calls: List[LayerCall] = []
        self.enclosed: Set[int] = set()
        self._uses: Dict[int, int] = Counter()

    @contextlib.contextmanager
    def over(self, layers: Iterable[Any]) -> Iterator[None]:
        watch = self

        def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            with watch._noting(layer):
                return super(type(layer), layer).__call__(*arguments, **keywords)  # type: ignore[misc]

        with contextlib.ExitStack() as scopes:
            for layer in {id(layer): layer for layer in layers}.values():
                scopes.enter_context(overridden(layer, __call__=call, **tfcompat.NO_AUTOGRAPH))
            yield

    def all_calls(self) -> List[LayerCall]:
        """At any depth, in the order in which they began."""

        def within(calls: List[LayerCall]) -> List[LayerCall]:
            return [one for call in calls for one in [call, *within(call.inner)]]

        return within(self.calls)

    @contextlib.contextmanager
    def _noting(self, layer: Any) -> Iterator[None]:
        if tf.executing_eagerly() or tf.get_default_graph() is not self.graph:
            self.enclosed.add(id(layer))  # no fault yet: Keras 3 tries a call in a scratch graph before the real one
            yield
            return
        first, use, outer, self.calls = self.graph.version, self._uses[id(layer)], self.calls, []
        self._uses[id(layer)] += 1
        yield
        self.calls = [*outer, LayerCall(layer, use, range(first, self.graph.version), self.calls)]
