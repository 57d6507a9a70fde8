"""What reaches the terminal: our own messages and tables, and none of TensorFlow's chatter."""

import contextlib
import logging
import os
import sys
import warnings
from logging.handlers import BufferingHandler
from typing import Iterator

from tqdm import tqdm

_logger = logging.getLogger("pipestages")


class _Handler(logging.Handler):
    """News goes to standard output and warnings to standard error, both above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("pipestages.compose") and record.levelno == logging.INFO:
            return  # The stage builder's list of stages; the allocation table says the same.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        # A closed pipe or a full disk under the log must not cost a run its checkpoint.
        with contextlib.suppress(OSError):
            tqdm.write(self.format(record), file=stream)
            stream.flush()


@contextlib.contextmanager
def messages(verbose: bool) -> Iterator[None]:
    """Shows the messages of the logger "pipestages", and TensorFlow's only if `verbose`."""
    handler, level, propagate = _Handler(), _logger.level, _logger.propagate
    _logger.addHandler(handler)
    _logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    _logger.propagate = False
    try:
        with warnings.catch_warnings():
            if not verbose:
                os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
                logging.getLogger("tensorflow").addFilter(_is_error)
                warnings.filterwarnings("ignore", module=r"(tensorflow|tensorboard|keras|tf_keras|google)")
            yield
    finally:
        logging.getLogger("tensorflow").removeFilter(_is_error)
        _logger.removeHandler(handler)
        _logger.setLevel(level)
        _logger.propagate = propagate


@contextlib.contextmanager
def loading_quietly() -> Iterator[None]:
    """Shuts standard error while TensorFlow may be loading: its C++ start-up messages ignore every log setting.

    Our own messages are held back meanwhile, and shown afterwards.
    """
    if _logger.isEnabledFor(logging.DEBUG) or "tensorflow" in sys.modules:
        yield
        return
    sys.stderr.flush()
    original, handlers, held = os.dup(2), _logger.handlers, BufferingHandler(sys.maxsize)
    _logger.handlers = [held]
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
        _logger.handlers = handlers
        for record in held.buffer:
            _logger.handle(record)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
