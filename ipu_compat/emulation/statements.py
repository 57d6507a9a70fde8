"""What a compiled computation does without returning it.

A session runs only what its fetches need. XLA compiles a function whole, so on an IPU an update, an enqueue, a loop or
a pipeline runs whether or not it is returned. In a loop's body XLA too drops what the body's results do not need.
"""

from typing import List, NamedTuple, Set

from pipestages import tfcompat
from pipestages.engine import built_pipelines
from pipestages.graph.effects import EffectFinder
from pipestages.graph.walking import in_order, sources
from pipestages.tfcompat import op_id, tf

_SET_UP_SOURCES = ("Placeholder", "RestoreV2")  # behind Keras's set_weights, and behind a Saver


class _Statement(NamedTuple):
    after: int  # the graph's version when it began
    result: tf.Operation


class Statements:
    """The vendor's loops, pipelines and enqueues in one computation. Each leaves ops behind that must never run."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph, self._start = graph, graph.version
        self._context = tfcompat.control_flow_context(graph)
        self._noted: List[_Statement] = []

    def note(self, after: int, result: tf.Operation) -> None:
        """`result` stands for all the ops made since the graph's version was `after`."""
        if result.graph is self._graph:
            self._noted = [*(one for one in self._noted if op_id(one.result) <= after), _Statement(after, result)]

    def effects(self) -> List[tf.Operation]:
        """The ops that the computation's results have to wait for."""
        made = [op for op in self._graph.get_operations() if op_id(op) > self._start]
        own = {op for op in made if not any(one.after < op_id(op) < op_id(one.result) for one in self._noted)}
        own = own.difference(*(built.flow.trace.origins for built in built_pipelines(self._graph)))
        acting = {one.result for one in self._noted} | _writes(self._graph, own)
        found = []
        for op in sorted(own if acting else (), key=op_id):
            if (op in acting or op.type in ("Exit", "Merge")) and self._is_outermost(op):
                behind = own.intersection(in_order([op], lambda one: sources(one) if one in own else []))
                if not acting.isdisjoint(behind) and not any(one.type in _SET_UP_SOURCES for one in behind):
                    found.append(op)
        return found

    def _is_outermost(self, op: tf.Operation) -> bool:
        context = tfcompat.control_flow_context(op)
        return (context.outer_context if op.type == "Exit" else context) is self._context


def _writes(graph: tf.Graph, ops: Set[tf.Operation]) -> Set[tf.Operation]:
    """Those that write a variable, other than to initialize it."""
    finder = EffectFinder(graph)
    initializers = {variable.initializer for variable in tf.global_variables() + tf.local_variables()}

    def writes(op: tf.Operation) -> bool:
        effects = finder.of_node(op.node_def)  # `of` loses sight of a variable in a version 1 loop
        return bool(finder.of(op).writes or (effects.writes and not effects.acts))

    def initializes(op: tf.Operation) -> bool:
        # A variable need not be in a collection, but its own ops bear its name.
        return op in initializers or op.name.startswith(op.inputs[0].op.name + "/Assign")

    return {op for op in ops if writes(op) and not initializes(op)}
