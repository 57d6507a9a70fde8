import fcntl
import os
import struct
import sys
import termios

import pytest

from pipestages.run import progress


@pytest.mark.parametrize("size, has_bar", [((24, 100), True), ((0, 0), False)])
def test_a_terminal_with_room_gets_a_bar_and_any_other_gets_lines(monkeypatch, caplog, size, has_bar):
    caplog.set_level("INFO", "pipestages")
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    with open(screen, "rb", buffering=0) as screen, open(terminal, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        shown = progress.Progress("step", 2, 4, bar=True)
        shown.update(4, {"loss": 0.5}, progress.Stopwatch())
        shown.close()
        print("end", file=terminal, flush=True)
        drawn = b""
        while b"end" not in drawn:
            drawn += screen.read(4096)
    assert (b"4/4" in drawn and b"loss: 0.5" in drawn) == has_bar
    assert ("step: 4/4, loss: 0.5" in caplog.text) != has_bar


def test_throughput_leaves_out_the_first_call_and_pauses(monkeypatch):
    clock = iter([0, 30, 32, 32, 50, 52])
    monkeypatch.setattr(progress.time, "perf_counter", lambda: next(clock))
    stopwatch = progress.Stopwatch()
    stopwatch.lap(100)
    stopwatch.lap(100)
    with stopwatch.paused():
        pass
    stopwatch.lap(100)
    monkeypatch.undo()
    assert stopwatch.summary() == {"samples_per_second": 50, "compile_seconds": 30, "timed_seconds": 4}
