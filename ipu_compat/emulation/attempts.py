"""The forms in which a loop is built for several replicas, and the way from one that does not fit to the next.

The form has to be chosen before the body is called, but depends on what the body holds. So a loop begins in the
likeliest form. What that form cannot hold raises `Rebuild`, and the body is called again in the next one.
"""

import contextlib
import enum
from typing import Any, Iterator, List, Sequence

from ipu_compat.symbols import NotSupported
from pipestages import engine, tfcompat
from pipestages.tfcompat import tf

_DISCARDED = (tf.GraphKeys.LOSSES, tf.GraphKeys.UPDATE_OPS, tf.GraphKeys.SUMMARIES)


class Form(enum.Enum):
    PLAIN = "a TensorFlow loop: there is one replica, or the engine sees to them"
    UNIFORM = "a TensorFlow loop, for as long as its values are the same in all replicas"
    ENGINE = "the body is the only stage of a pipeline"
    ROWS = "a TensorFlow loop whose values have a row for each replica"


class Attempt:
    """One loop that is being built. `context` is TensorFlow's for the loop, once it has been entered."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.context: Any = None


class Rebuild(BaseException):
    """Ends an attempt. It is no `Exception`, so that a program's own handlers let it pass."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.attempt = attempt


def leave(form: Form, attempts: Sequence[Attempt]) -> None:
    """Have the outermost of `attempts` that is in this form built again, if there is one."""
    for attempt in attempts:
        if attempt.form is form:
            raise Rebuild(attempt)


def context_here() -> Any:
    """What tells the innermost conditional, loop or function that is being built from all others."""
    graph = tf.get_default_graph()
    return tfcompat.control_flow_context(graph) or graph


def is_directly_in(attempts: Sequence[Attempt], graph: tf.Graph) -> bool:
    """Whether no `tf.cond` or `tf.while_loop` stands between here and the innermost of `attempts`, or `graph`."""
    return context_here() is [graph, *(attempt.context for attempt in attempts if attempt.context)][-1]


class Leftovers:
    """What the attempts at one loop leave in the graph. Their ops never run, but their variables stay."""

    def __init__(self) -> None:
        self._graph = tf.get_default_graph()
        self._known = {variable.name for variable in tf.global_variables()}
        self._entries = {key: self._graph.get_collection(key) for key in self._graph.collections}

    @contextlib.contextmanager
    def discarded(self) -> Iterator[None]:
        """For the next attempt, which gets the same variables from `get_variable`, and may enqueue again."""
        for key in self._graph.collections:
            if key in _DISCARDED or isinstance(key, engine.Outfeed):
                self._graph.get_collection_ref(key)[:] = self._entries.get(key, [])
        made = [variable for variable in tf.global_variables() if variable.name not in self._known]
        if not made:
            yield
            return
        first = len(self._graph.get_operations())
        with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, auxiliary_name_scope=False):
            yield
        self._require_reuse(made, self._graph.get_operations()[first:])

    def _require_reuse(self, variables: List[tf.Variable], ops: List[tf.Operation]) -> None:
        used = {tensor.op for op in ops for tensor in op.inputs}
        for variable in variables:
            if variable.op not in used and variable is not tf.train.get_global_step():
                raise NotSupported(
                    "With several IPUs, the body of a loop that holds a pipeline or another loop is called twice, and "
                    f"the second call did not find {variable.op.name} again. Make that variable before the loop."
                )
