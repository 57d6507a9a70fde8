"""Makes `/device:IPU:0` a name that stock TensorFlow can place: it stands for the default device."""

import contextlib
import functools
import re
import threading
from typing import Any, Callable, Iterator, Optional

from ipu_compat.patches import Patches
from pipestages.tfcompat import tf

_IPU = re.compile(r"(?:^|/)(?:device:)?IPU(?::(\d+|\*))?$", re.IGNORECASE)
_OTHER = re.compile("CPU|GPU|TPU", re.IGNORECASE)
_scope = threading.local()


def current_ordinal() -> Optional[int]:
    """The number of the IPU device that the enclosing scopes name, if they name one."""
    return getattr(_scope, "ordinal", None)


@contextlib.contextmanager
def watching(notify: Callable[[int], None]) -> Iterator[None]:
    """Have `notify` called with the number of each IPU device whose scope is entered in the block."""
    before, _scope.notify = getattr(_scope, "notify", None), notify
    try:
        yield
    finally:
        _scope.notify = before


def accept_ipu_names(patches: Patches) -> None:
    stock = tf.Graph.device

    @functools.wraps(stock)
    @contextlib.contextmanager
    def device(graph: tf.Graph, device_name_or_function: Any) -> Iterator[None]:
        name = device_name_or_function
        with contextlib.ExitStack() as scopes:
            # TensorFlow's own merging functions are callable too, and have to stay what they are.
            if callable(name) and not hasattr(name, "shortcut_string_merge"):
                name = _without_ipus(name)
            elif not callable(name):
                match = _IPU.search(_text(name))
                if match:
                    scopes.enter_context(stock(graph, None))  # an IPU overrides the CPU of a scope further out
                    scopes.enter_context(_on(int((match.group(1) or "0").replace("*", "0"))))
                    name = _IPU.sub("", _text(name))
                elif name is None or _OTHER.search(_text(name)):
                    scopes.enter_context(_on(None))
            scopes.enter_context(stock(graph, name))
            yield

    patches.set(tf.Graph, "device", device)


@contextlib.contextmanager
def _on(ordinal: Optional[int]) -> Iterator[None]:
    before, _scope.ordinal = current_ordinal(), ordinal
    if ordinal is not None and getattr(_scope, "notify", None):
        _scope.notify(ordinal)
    try:
        yield
    finally:
        _scope.ordinal = before


def _without_ipus(choose: Callable[[tf.Operation], Any]) -> Callable[[tf.Operation], str]:
    return lambda op: _IPU.sub("", _text(choose(op)))


def _text(name: Any) -> str:
    return name.to_string() if hasattr(name, "to_string") else name or ""
