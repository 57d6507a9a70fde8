"""Whether this thread is in the scope of a strategy."""

import contextlib
import threading
from typing import Iterator, NamedTuple, Optional

_thread = threading.local()


class Scope(NamedTuple):
    ordinal: int  # of its IPU device
    extends_keras: bool


def current() -> Optional[Scope]:
    return getattr(_thread, "scope", None)


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    before, _thread.scope = current(), scope
    try:
        yield
    finally:
        _thread.scope = before
