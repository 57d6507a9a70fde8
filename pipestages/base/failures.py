"""Ways for a run to end early that are no fault in the program, and so need no traceback."""

from pipestages.errors import UserError


class RunFailed(RuntimeError):
    """The run cannot go on: it diverged, the disk is full, or `verify` found a difference. Exit status 1."""


class Ended(Exception):
    """The run ends with `status`, and all that there is to say has been said."""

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
