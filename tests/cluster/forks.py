"""Real Python processes that do not each pay for loading TensorFlow: one loads it, and forks on request."""

import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.network import enter

ROOT = Path(__file__).resolve().parents[2]


def environment(**variables):
    """This process's, without what would put a child into somebody's cluster."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "TF_CONFIG"))}
    return {**kept, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **variables}


def wait_for(condition, describe=lambda: ""):
    """Gives up after four minutes, of which a pause of this process uses none."""
    for _ in range(12000):
        result = condition()
        if result:
            return result
        time.sleep(0.02)
    raise TimeoutError(describe())


class Process:
    def __init__(self, folder):
        self.folder = folder

    def read(self, name):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).read_text()
        return ""

    def await_line(self, text):
        wait_for(lambda: text in self.read("stdout") or self.read("status"), lambda: self.read("stderr"))
        assert text in self.read("stdout"), self.read("stderr")

    def send_signal(self, number):
        os.kill(int(wait_for(lambda: self.read("pid"))), number)

    def wait(self):
        return int(wait_for(lambda: self.read("status"), lambda: self.read("stdout") + self.read("stderr")))


class Forker:
    def __init__(self):
        command, variables = [sys.executable, "-m", __name__], environment(TF_CPP_MIN_LOG_LEVEL="3")
        self._parent = subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True)

    def start(self, folder, arguments, variables, host=None):
        """Like `python -m ARGUMENTS` in a new `folder`, which gets the files pid, stdout, stderr and status.

        `host` is one of a `Network`'s `pids`.
        """
        folder.mkdir(exist_ok=True)
        self._parent.stdin.write(json.dumps([str(folder), arguments, variables, host]).encode() + b"\n")
        self._parent.stdin.flush()
        return Process(folder)

    def close(self):
        os.killpg(self._parent.pid, signal.SIGKILL)
        self._parent.communicate()


def serve():
    import pipestages.run.training  # noqa: F401

    for line in iter(sys.stdin.readline, ""):
        if os.fork() == 0:
            return run(*json.loads(line))
    os.killpg(0, signal.SIGKILL)  # the tests were killed


def run(folder, arguments, variables, host):
    os.chdir(folder)
    child = os.fork()
    if child:
        Path("pid").write_text(str(child))
        status = os.waitpid(child, 0)[1]
        Path("status").write_text(str(os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)))
        os._exit(0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    if host:
        enter(host)
    os.environ.update(variables)
    sys.argv, tempfile.tempdir = arguments, None
    runpy.run_module(arguments[0], run_name="__main__")


if __name__ == "__main__":
    serve()
