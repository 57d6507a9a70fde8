"""Exceptions that end a run early, with an exit status and no traceback."""

from pipestages.errors import UserError


class RunFailed(RuntimeError):
    """The run cannot go on: it diverged, the disk is full, or `verify` found a difference. Exit status 1."""


class Ended(Exception):
    """A silent end of the run, with exit status `status`. Its cause has been reported already."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Stopped(Ended):
    """A signal ended the run, after its state was saved. Exit status 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


def exit_status(error: BaseException) -> int:
    if isinstance(error, Ended):
        return error.status
    return 2 if isinstance(error, UserError) else 130 if isinstance(error, KeyboardInterrupt) else 1
