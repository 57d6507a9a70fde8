"""A network whose layers are the parts of one call, from each split point to the next.

The call cannot be taken apart, so the first layer runs all of it, and tells the engine whenever it passes into the
next stage. The last layer returns the result. The engine partitions by dataflow, so whatever a later part
uses of an earlier one, such as a residual, goes straight there.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Dict, List, NamedTuple, Optional, Sequence

import wrapt

from pipestages import engine, tfcompat
from pipestages.compose.allocation import record_spans
from pipestages.compose.assignment import Assignment
from pipestages.compose.layers import Layer, Names
from pipestages.compose.network import Network
from pipestages.compose.paths import Path, path_name, replaced
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.errors import UserError
from pipestages.tfcompat import tf

START, END = "(start)", "(end)"


class SplitPoint(NamedTuple):
    """The moment before the layer at `path` is first called, or the one after that call."""

    path: Path
    after: bool = False

    @property
    def name(self) -> str:
        return END if self.after else path_name(self.path)


@dataclass(frozen=True)
class Call:
    """A model's call, with its split points.

    Attributes:
        prepared: gives a scope in which the paths of `points` lead to the layers that will be called.
        function: calls the model on the values named in `reads`.
    """

    model: Any
    prepared: Callable[[], ContextManager[None]]
    function: Callable[..., Any]
    points: Sequence[SplitPoint]
    reads: Names
    writes: Optional[Names]


class CallNetwork(Network):
    def __init__(self, call: Call, outputs: Any, head: Any, inputs: Names, fields: Names) -> None:
        super().__init__(_CallTracker(call, []).layers(), outputs, head, inputs, fields)
        self._call = call

    def stages(self, assignment: Assignment) -> List[Callable[..., Any]]:
        tracker = _CallTracker(self._call, [stage[0] for stage in assignment.stages[1:]])
        *stages, last = Network(tracker.layers(), self.outputs, self.head, self.inputs, self.fields).stages(assignment)

        @functools.wraps(last)
        def last_stage(*arguments: Any, **fields: Any) -> Any:
            outputs = last(*arguments, **fields)
            if not tf.get_default_graph().building_function:
                record_spans(tracker.first_ops)
            return outputs

        return [*stages, last_stage]


class _CallTracker:
    """Follows the call past its split points. `cuts` names those at which a stage starts.

    Attributes:
        first_ops: for each stage, how many ops the graph had at its start.
    """

    def __init__(self, call: Call, cuts: Sequence[str]) -> None:
        self._call, self._cuts = call, cuts
        self.first_ops: List[int] = []

    def layers(self) -> List[Layer]:
        call = self._call
        if not call.points:
            return [Layer(START, lambda *values: self._take_result(self._run(*values)), call.reads, call.writes)]
        middle = [Layer(point.name, dict, reads=()) for point in call.points[:-1]]
        last = Layer(call.points[-1].name, self._take_result, (), call.writes)
        return [Layer(START, self._run, call.reads), *middle, last]

    def _run(self, *values: Any) -> Dict[str, Any]:
        if self._cuts and choose_backend() == GRAPHCORE:
            raise UserError(
                f"The split point {self._cuts[0]!r} cannot be expressed on the Graphcore back end, where each stage is "
                "a function of its own and one call cannot span two. List the model's parts with compose.chain or "
                "compose.Layer, and cut that list."
            )
        self._graph, self._device = tf.get_default_graph(), tfcompat.current_device()
        self._passed: List[SplitPoint] = []
        self._enclosed: List[SplitPoint] = []
        self.first_ops = [len(self._graph.get_operations())]
        watched = self._call.points if self._cuts else []
        with self._call.prepared(), contextlib.ExitStack() as scopes:
            for point in watched:
                reach = tf.autograph.experimental.do_not_convert()(functools.partial(self._reach, point))
                watch = functools.partial(_Watched, reach=reach, after=point.after)
                scopes.enter_context(replaced(self._call.model, point.path, watch))
            self._result = self._call.function(*values)
        if len(self._passed) < len(watched):
            raise UserError(self._why_missed(watched[len(self._passed)]))
        return {}

    def _take_result(self, _: Any = None) -> Any:
        return vars(self).pop("_result")

    def _reach(self, point: SplitPoint) -> None:
        if point in self._passed:
            return
        if tf.get_default_graph() is not self._graph:
            self._enclosed.append(point)  # no fault yet: Keras 3 tries a call in a scratch graph before the real one
            return
        expected = self._call.points[len(self._passed)]
        if point != expected:
            raise UserError(self._why_missed(expected, point))
        self._passed.append(point)
        if point.name in self._cuts:
            self._start_stage(point)

    def _start_stage(self, point: SplitPoint) -> None:
        self.first_ops.append(len(self._graph.get_operations()))
        context = engine.current_trace()
        if context is None or context.start_next_stage is None:  # the stages are being called plainly
            return
        if tfcompat.current_device() != self._device:
            raise UserError(f"The split point {point.name!r} is inside the model's own tf.device scope. Move it out.")
        context.start_next_stage()
        self._device = tfcompat.current_device()

    def _why_missed(self, point: SplitPoint, instead: Optional[SplitPoint] = None) -> str:
        name = path_name(point.path)
        if instead is None or point in self._enclosed:
            return why_never_called(name, point in self._enclosed)
        return (
            f"The model calls {instead.name!r} without having called {name!r}. "
            "Set the start points in the order of the call, on layers that it uses."
        )


def why_never_called(name: str, is_enclosed: bool) -> str:
    if is_enclosed:
        return f"{name!r} is called inside a conditional, a loop or a tf.function, where no stage can start."
    return (
        f"The model never called {name!r}, so no stage can start there. It may be unused in this mode, or be "
        "reached under another path, through one of its methods, or in a tf.function that was traced before."
    )


class _Watched(wrapt.ObjectProxy):
    """A proxy for a layer that reports its calls."""

    def __init__(self, layer: Any, reach: Callable[[], None], after: bool) -> None:
        super().__init__(layer)
        self._self_reach, self._self_after = reach, after

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._self_after:
            self._self_reach()
        result = self.__wrapped__(*arguments, **keywords)
        if self._self_after:
            self._self_reach()
        return result
