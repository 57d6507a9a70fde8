"""Ways for a run to end early that are no fault in the program, and so need no traceback."""


class RunFailed(RuntimeError):
    """The run cannot go on: it diverged, the disk is full, or `verify` found a difference. Exit status 1."""


class Stopped(Exception):
    """A signal ended the run, after its state was saved. Exit status 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
