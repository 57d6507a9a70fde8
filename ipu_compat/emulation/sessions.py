"""Checks that are made when an op is about to run, as the vendor's compiler makes them.

They are made in Python, before the run: no op can raise each of the vendor's error classes, and a run that is refused
should not have taken anything from its infeed.
"""

import functools
from typing import Any, Callable, Dict, FrozenSet, Iterable, List, Mapping

from ipu_compat.patches import Patches
from pipestages.engine import built_pipelines
from pipestages.graph.walking import in_order, sources
from pipestages.session import session_config
from pipestages.tfcompat import nest, tf

Check = Callable[[], None]
_KEY = ("ipu_compat", "checks")  # a key that is no string stays out of saved graphs


class _Checks:
    def __init__(self) -> None:
        self.of_op: Dict[tf.Operation, List[Check]] = {}
        self.of_run: Dict[FrozenSet[tf.Operation], List[Check]] = {}

    def due(self, fetched: FrozenSet[tf.Operation]) -> List[Check]:
        if fetched not in self.of_run:
            checks = [check for op in in_order(fetched, sources) for check in self.of_op.get(op, ())]
            self.of_run[fetched] = list(dict.fromkeys(checks))
        return self.of_run[fetched]


def before_running(ops: Iterable[tf.Operation], check: Check) -> None:
    """Have `check()` called before each run that needs one of `ops`."""
    for op in ops:
        if not op.graph.get_collection(_KEY):
            op.graph.add_to_collection(_KEY, _Checks())
        (checks,) = op.graph.get_collection(_KEY)
        checks.of_op.setdefault(op, []).append(check)
        checks.of_run.clear()


def ops_of(structure: Any) -> List[tf.Operation]:
    """The ops behind a nest of tensors, variables and operations."""
    ops = [getattr(value, "op", value) for value in nest.flatten(structure)]
    return [op for op in ops if isinstance(op, tf.Operation)]


def watch_sessions(patches: Patches) -> None:
    base = tf.Session.__base__  # which InteractiveSession shares
    initialise, make_callable = tf.Session.__init__, base.make_callable

    @functools.wraps(initialise)
    def tuned(session: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
        graph = graph or tf.get_default_graph()
        is_ours = not target and isinstance(graph, tf.Graph) and built_pipelines(graph)
        initialise(session, target, graph, session_config(graph, config) if is_ours else config)

    @functools.wraps(make_callable)
    def make_checked_callable(session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        run = make_callable(session, fetches, *args, **kwargs)
        return functools.partial(_checked(lambda _, __, *feeds, **options: run(*feeds, **options)), session, fetches)

    patches.set(tf.Session, "__init__", tuned)
    patches.set(base, "make_callable", make_checked_callable)
    for name in ("run", "partial_run_setup"):
        patches.set(base, name, _checked(getattr(base, name)))


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        for checks in session.graph.get_collection(_KEY):
            for check in checks.due(_fetched(session.graph, fetches)):
                check()
        return method(session, fetches, *args, **kwargs)

    return checked


def _fetched(graph: tf.Graph, fetches: Any) -> FrozenSet[tf.Operation]:
    found = []
    for fetch in _leaves(fetches):
        try:
            found.append(graph.as_graph_element(fetch) if isinstance(fetch, str) else fetch)
        except (KeyError, ValueError):  # the session has its own words for that
            continue
    return frozenset(ops_of(found))


def _leaves(fetches: Any) -> List[Any]:
    """`nest` sorts a dict's keys, which fails for a monitored session's: they are its hooks and a string."""
    if not isinstance(fetches, (Mapping, list, tuple)):
        return [fetches]
    return [leaf for part in (fetches.values() if isinstance(fetches, Mapping) else fetches) for leaf in _leaves(part)]
