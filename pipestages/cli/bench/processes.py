"""Starts a process for one repeat of a run, and finds out how it ended."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any, Dict, Iterator, List

from pipestages.base.failures import RunFailed, Stopped
from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.notices import report_once
from pipestages.base.signals import describe_kill
from pipestages.cli.bench.runs import Run

_WORKER = "pipestages.cli.bench.worker"
_SECONDS_BETWEEN_LOOKS = 0.25


def measure_apart(run: Run, log: AnyPath, signals: List[int], verbose: bool) -> Dict[str, Any]:
    """One measurement, whose output is added to `log`. Raises RunFailed, or Stopped once `signals` holds any."""
    request: Dict[str, Any] = {"layers": run.layers, "mode": run.mode.value, "verbose": verbose}
    request.update(steps=run.timing.steps, warmup_steps=run.timing.warmup_steps)
    with tempfile.TemporaryDirectory(prefix="pipestages-bench-") as scratch, _appending(log) as output:
        request_file, answer_file = Path(scratch, "request.json"), Path(scratch, "answer.json")
        request_file.write_text(json.dumps(request, default=str), encoding="utf-8")
        command = [sys.executable, "-m", _WORKER, str(request_file), str(answer_file)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            status = _wait(process, run.timing.timeout, signals)
        finally:
            process.kill()
            process.wait()
        if status < 0:
            raise RunFailed(describe_kill("Its process", -status))
        if status or not answer_file.exists():
            raise RunFailed(f"Its process ended with status {status} and no result.")
        answer = json.loads(answer_file.read_text(encoding="utf-8"))
    for warning in answer["warnings"]:
        report_once(warning)
    if "error" in answer:
        raise RunFailed(answer["error"])
    return answer["measurement"]


@contextlib.contextmanager
def _appending(log: AnyPath) -> Iterator[IO[bytes]]:
    """A file to which a process can write. A log in a store gets its content afterwards."""
    with log.open("ab") as file:
        if isinstance(log, Path):
            yield file
            return
        with tempfile.TemporaryFile() as local:
            try:
                yield local
            finally:
                local.seek(0)
                shutil.copyfileobj(local, file)


def _wait(process: Any, timeout: float, signals: List[int]) -> int:
    start = time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_BETWEEN_LOOKS)
        # First, because Ctrl-C reaches the worker too, and that is not the run's failure.
        if signals:
            raise Stopped(signals[0])
        if process.returncode is not None:
            return process.returncode
        if timeout and time.monotonic() - start > timeout:
            raise RunFailed(f"It took longer than its timeout of {timeout:g} seconds.")
