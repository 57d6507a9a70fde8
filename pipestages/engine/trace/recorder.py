"""Runs user code against the default graph, and notes which part of the pipeline made each op."""

import contextlib
import enum
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Set, Tuple

from pipestages import tfcompat
from pipestages.tfcompat import tf
from pipestages.tfcompat.tracing_graph import TracingGraph


class Phase(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Origin(NamedTuple):
    """Only forward ops have a stage from the start; the partition finds those of backward ops."""

    phase: Phase
    stage: int = -1


class Recorder:
    """Ops that no scope of a recorder made are *outer*: they belong to the user's graph, and run where they stand.

    Attributes:
        made: for each titled scope, its ops with their inputs as the user's code left them, before any rewrite.
    """

    def __init__(self, graph: tf.Graph) -> None:
        self.graph = graph
        self.origins: Dict[tf.Operation, Origin] = {}
        self.made: List[Tuple[str, Dict[tf.Operation, Tuple[tf.Tensor, ...]]]] = []
        self._set_up: Set[int] = set()
        self._makes_slots_old_style = False
        self._cuts: List[Tuple[int, str]] = []
        self._ahead: List[List[tf.Operation]] = []

    def cut(self, title: str) -> None:
        """Leave the ops that the open scope makes from now on to the next scope, whose title this is."""
        self._cuts.append((len(self.graph.get_operations()), title))

    @contextlib.contextmanager
    def scope(self, origin: Origin, title: str = "") -> Iterator[None]:
        """Attribute the ops made inside to `origin`, and errors to `title`.

        It adds no name scope, or the names of variables would depend on the cuts.
        """
        first = len(self.graph.get_operations())
        # Stages may only write resource variables, but an optimizer's slots have to be of their variable's kind.
        self._makes_slots_old_style = origin.phase is Phase.UPDATE and any(
            tfcompat.is_ref(variable.op.outputs[0]) for variable in tf.trainable_variables()
        )
        try:
            with tfcompat.control_flow_version(2), tf.variable_creator_scope(self._make_variable):
                yield
        except Exception as error:
            if title:
                _name_the_place(error, self._cuts[-1][1] if self._cuts else title)
            raise
        ops = self._take_ops(first)
        self.origins.update(dict.fromkeys(ops, origin))
        if title:
            self.made.append((title, {op: tuple(op.inputs) for op in ops}))

    def _take_ops(self, first: int) -> List[tf.Operation]:
        every = self.graph.get_operations()
        bounds = [first, *(number for number, _ in self._cuts), len(every)]
        outer = {inner.op for _, inner in self.graph.outer_tensors} if isinstance(self.graph, TracingGraph) else ()
        own, *later = [
            [every[n] for n in range(*span) if n not in self._set_up and every[n] not in outer]
            for span in zip(bounds, bounds[1:])
        ]
        inherited = self._ahead[0] if self._ahead else []
        self._cuts, self._ahead = [], self._ahead[1:] + later
        return inherited + own

    def _make_variable(self, create: Callable[..., Any], **arguments: Any) -> Any:
        first = len(self.graph.get_operations())
        variable = create(**(arguments if self._makes_slots_old_style else dict(arguments, use_resource=True)))
        self._set_up.update(range(first, len(self.graph.get_operations())))
        return variable


def _name_the_place(error: Exception, title: str) -> None:
    """Keep the error's class and traceback, since callers catch and debug by them."""
    if isinstance(error, tf.errors.OpError):
        tfcompat.set_error_message(error, f"In {title}: {error.message}")
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"In {title}: {error.args[0]}",)
    else:
        error.args += (f"in {title}",)
