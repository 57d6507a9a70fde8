"""Exit statuses of a worker's process, and an immediate exit."""

import atexit
import contextlib
import os
import sys
from typing import IO, Callable, List, NoReturn, Tuple

WORKER_LOST = 75  # EX_TEMPFAIL of sysexits.h: trying again may help

_last_tasks: List[Tuple[int, Callable[[], None]]] = []


def say(text: str, stream: IO[str]) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed log must not keep the process alive
        stream.write(f"pipestages: {text}\n")
        stream.flush()


def at_any_exit(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but for `exit_now` too, and not for a fork."""
    _last_tasks.append((os.getpid(), function))


@atexit.register
def _run_last_tasks() -> None:
    for pid, function in _last_tasks:
        if pid == os.getpid():
            with contextlib.suppress(OSError):
                function()


def exit_now(status: int) -> NoReturn:
    """End the process, from any thread. Others may be waiting inside TensorFlow, where no exception reaches them."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    _run_last_tasks()
    os._exit(status)
