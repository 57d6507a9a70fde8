"""The pipeline whose stages a thread is tracing."""

import contextlib
import threading
from typing import Generic, Iterator, Optional, TypeVar

_State = TypeVar("_State")


class TraceScope(Generic[_State]):
    """Holds a back end's state of one trace, for the calls that the stages make into pipestages.

    Each back end has its own, since the Graphcore one may be calling an imitation that traces on the engine.
    """

    def __init__(self) -> None:
        self._thread = threading.local()

    def current(self) -> Optional[_State]:
        return getattr(self._thread, "state", None)

    @contextlib.contextmanager
    def entered(self, state: _State) -> Iterator[_State]:
        if self.current() is not None:
            raise ValueError("A pipeline cannot be built inside another pipeline's stage.")
        self._thread.state = state
        try:
            yield state
        finally:
            self._thread.state = None
