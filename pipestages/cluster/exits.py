"""Exit statuses of a worker's process, and an immediate exit."""

import contextlib
import os
import sys
from typing import IO, NoReturn

WORKER_LOST = 75  # EX_TEMPFAIL of sysexits.h: trying again may help


def say(text: str, stream: IO[str]) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed log must not keep the process alive
        stream.write(f"pipestages: {text}\n")
        stream.flush()


def exit_now(status: int) -> NoReturn:
    """End the process, from any thread. Others may be waiting inside TensorFlow, where no exception reaches them."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
