"""Lets a run finish its step and save before it obeys Ctrl-C or SIGTERM."""

import contextlib
import signal
import threading
from typing import Iterator, List, Sequence


@contextlib.contextmanager
def deferred_signals(numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM)) -> Iterator[List[int]]:
    """Collects the signals in the list that it yields.

    A repeat does not cut the save short: `timeout` and job schedulers send one signal to the process and another to
    its group.
    """
    received: List[int] = []
    handled = numbers if threading.current_thread() is threading.main_thread() else ()
    before = [signal.signal(number, lambda number, _: received.append(number)) for number in handled]
    try:
        yield received
    finally:
        for number, handler in zip(handled, before):
            signal.signal(number, handler)


def describe_kill(who: str, number: int) -> str:
    """A sentence that says which signal ended the process `who`."""
    name = next((member.name for member in signal.Signals if member == number), f"signal {number}")
    hint = " The system does that when memory runs out." if number == signal.SIGKILL else ""
    return f"{who} was killed by {name}.{hint}"
