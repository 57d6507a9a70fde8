"""The progress bar, and the stopwatch that measures throughput."""

import contextlib
import logging
import os
import sys
import time
from typing import Dict, Iterator, Mapping, Optional

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10.0

_logger = logging.getLogger(__name__)


class Stopwatch:
    """Measures throughput. The first call compiles the graph, so it is counted apart, with the time to build."""

    def __init__(self) -> None:
        self._mark = time.perf_counter()
        self._compile_seconds: Optional[float] = None
        self._first_samples = 0
        self._samples = 0
        self._seconds = 0.0

    def lap(self, samples: int) -> None:
        """Counts the time since the last lap toward `samples` more samples."""
        now = time.perf_counter()
        if self._compile_seconds is None:
            self._compile_seconds, self._first_samples = now - self._mark, samples
        else:
            self._seconds += now - self._mark
            self._samples += samples
        self._mark = now

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._mark += time.perf_counter() - start

    @property
    def samples_per_second(self) -> float:
        """The steady rate; with only one call to go by, that call's rate, compilation included."""
        if self._samples:
            return self._samples / self._seconds
        return self._first_samples / self._compile_seconds if self._compile_seconds else 0.0

    def summary(self) -> Dict[str, float]:
        return {
            "samples_per_second": self.samples_per_second,
            "compile_seconds": self._compile_seconds or 0.0,
            "timed_seconds": self._seconds,
        }


class Progress:
    """A progress bar on a terminal. Anywhere else, a line for the first and last update and every ten seconds."""

    def __init__(self, unit: str, start: int, total: int, bar: bool) -> None:
        self._unit, self._total = unit, total
        self._bar = tqdm(initial=start, total=total, unit=unit, dynamic_ncols=True) if bar and _has_room() else None
        self._next_update = 0.0

    def update(self, done: int, metrics: Mapping[str, float], stopwatch: Stopwatch) -> None:
        now = time.monotonic()
        if now < self._next_update and done < self._total:
            return
        status = format_metrics(metrics)
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(done - self._bar.n)
            self._next_update = now + self._bar.mininterval
            return
        parts = [f"{self._unit}: {done}/{self._total}", status]
        if stopwatch.summary()["timed_seconds"]:
            parts.append(f"throughput: {stopwatch.samples_per_second:.2f} samples/sec,")
        _logger.info("%s", ", ".join(filter(None, parts)))
        self._next_update = now + _SECONDS_BETWEEN_LINES

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _has_room() -> bool:
    """A container's terminal may report a size of zero, on which tqdm draws nothing."""
    return sys.stderr.isatty() and min(os.get_terminal_size(sys.stderr.fileno())) > 0


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {value:.5g}" for name, value in metrics.items())
