"""How a worker gets ready to read a dataset that needs files or Python.

No Python object leaves the chief. A recipe names a function and its arguments, and each worker calls that itself:

    chief                                    worker
    opened = function(*arguments)            opened = function(*arguments)
    opened.fingerprint()  ── equal? ──       opened.fingerprint()
    dataset.map(numpy_function(opened))      the same map calls the worker's own `opened`
"""

import importlib
import json
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from pipestages import tfcompat
from pipestages.cluster.description import Cluster
from pipestages.graph.effects import PYTHON_OPS, nodes_within
from pipestages.tfcompat import tf

_KEY = ("pipestages", "recipes")
_FOLLOW = "pipestages_follow_recipe"
_opened: Dict[str, Any] = {}  # by their recipes, for the life of a worker


class Recipe(NamedTuple):
    """
    Attributes:
        op: the dataset's last op. Given the same files, it makes the same sequence everywhere.
        opened: the chief's own result of `function`.
    """

    op: tf.Operation
    opened: Any
    function: Callable[..., Any]
    arguments: Sequence[Any]

    def as_text(self) -> str:
        name = [self.function.__module__, self.function.__name__]
        return json.dumps([name, self.arguments, self.opened.fingerprint(), _tokens(self.op)])


def with_recipe(dataset: tf.data.Dataset, opened: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """`dataset`, which any worker may then read whose `function(*arguments)` has the `fingerprint()` of `opened`.

    The function is a module's, and JSON can hold its arguments. If the dataset's last step calls Python, that is
    `opened`.
    """
    if not tf.executing_eagerly():
        op = tf.data.experimental.to_variant(dataset).op
        op.graph.add_to_collection(_KEY, Recipe(op, opened, function, arguments))
    return dataset


def recipes_among(ops: Sequence[tf.Operation]) -> List[Recipe]:
    return [recipe for recipe in ops[0].graph.get_collection(_KEY) if recipe.op in ops]


def needs_the_chief(op: tf.Operation) -> bool:
    """Whether it calls Python that no recipe gives to the workers."""
    tokens = set(_tokens(op))
    return bool(tokens and tokens.difference(*(_tokens(recipe.op) for recipe in op.graph.get_collection(_KEY))))


def prepare_workers(joined: Optional[Cluster], recipes: Sequence[Recipe], devices: Sequence[str]) -> Optional[str]:
    """Have the workers of `devices` follow the recipes. Returns why one of them cannot."""
    if joined is None:
        return "the workers did not join through pipestages"
    texts, answers = [recipe.as_text() for recipe in recipes], []
    with tf.Graph().as_default():
        for device in (device for device in devices if device != joined.host):
            with tf.device(device):
                answers += [(device, tf.raw_ops.PyFunc(input=[one], token=_FOLLOW, Tout=[tf.string])) for one in texts]
        with tf.Session(joined.target) as session:
            faults = session.run([answer[0] for _, answer in answers])
    reasons = [f"{device} {fault.decode()}" for (device, _), fault in zip(answers, faults) if fault]
    return reasons[0] if reasons else None


def serve() -> None:
    """Let the chief's graphs have this process follow recipes."""
    tfcompat.register_python_function(_FOLLOW, _follow)


def _tokens(op: tf.Operation) -> List[str]:
    return [node.attr["token"].s.decode() for node in nodes_within(op.graph, op.node_def) if node.op in PYTHON_OPS]


def _follow(text: bytes) -> str:
    (module, name), arguments, fingerprint, tokens = json.loads(text.decode())
    key = json.dumps([module, name, arguments, fingerprint])
    if key not in _opened:
        try:
            opened = getattr(importlib.import_module(module), name)(*arguments)
            if opened.fingerprint() != fingerprint:
                return "has other data than the chief"
        except Exception as error:  # whatever the cause, the chief can read in its place
            return f"cannot open the data ({str(error).rstrip('.')})"
        _opened[key] = opened
    for token in tokens:
        tfcompat.register_python_function(token, _opened[key])
    return ""
