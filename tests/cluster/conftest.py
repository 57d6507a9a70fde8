import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.network import Network, Unavailable
from pipestages.cluster.layout import local_description
from pipestages.cluster.ports import reserved_ports
from pipestages.cluster.transport.secret import make_secret
from tests.cluster.forks import Process, environment

# Long enough for a busy machine. A test that waits for one of them shortens it.
PATIENT = {"PIPESTAGES_WORKER_TIMEOUT": "200"}


@pytest.fixture
def hosts(forker, tmp_path):
    """Starts a module on each host of a cluster. Each has its own folder, so that relative paths are not shared."""
    numbers = itertools.count()

    def start(count, *arguments, absent=(), **variables):
        ports, number = stack.enter_context(reserved_ports(count)), next(numbers)
        return [
            forker.start(
                tmp_path / f"cluster{number}-host{index}",
                list(map(str, arguments)),
                {**PATIENT, "TF_CONFIG": local_description(ports, index), **variables},
            )
            for index in range(count)
            if index not in absent
        ]

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def secrets(tmp_path):
    """Makes a secret by its name."""

    def make(name="ours"):
        if not shutil.which("openssl"):
            pytest.skip("a secret is made by the openssl command")
        make_secret(tmp_path / f"{name}.pem")
        return tmp_path / f"{name}.pem"

    return make


@pytest.fixture
def network():
    """Makes a `Network`."""

    def make(count, **conditions):
        try:
            return stack.enter_context(Network(count, **conditions))
        except Unavailable as reason:
            pytest.skip(f"network namespaces cannot be made here: {reason}")

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def slurm(tmp_path):
    """Gives the variables that srun sets for a task. TensorFlow 1.15 asks `scontrol` for the nodes, so there is one."""

    def variables(nodes, per_node, node, task):
        (tmp_path / "scontrol").write_text("#!/bin/sh\n" + "".join(f"echo {name}\n" for name in nodes))
        (tmp_path / "scontrol").chmod(0o755)
        count = len(nodes) * per_node
        step = {"NUM_TASKS": count, "NODELIST": ",".join(nodes), "TASKS_PER_NODE": f"{per_node}(x{len(nodes)})"}
        job = {"NTASKS": count, "NTASKS_PER_NODE": per_node, "PROCID": nodes.index(node) * per_node + task}
        job.update({f"STEP_{name}": value for name, value in step.items()}, LOCALID=task, JOB_ID=7, STEP_ID=0)
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        return {"SLURMD_NODENAME": node, "PATH": path, **{f"SLURM_{name}": str(value) for name, value in job.items()}}

    return variables


class Launcher(Process):
    """`pipestages launch` as a real process."""

    def __init__(self, folder, arguments, variables):
        super().__init__(folder)
        with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as err:
            command = [sys.executable, "-m", "pipestages", "launch", *map(str, arguments)]
            self.process = subprocess.Popen(command, cwd=folder, env=environment(**variables), stdout=out, stderr=err)

    def read(self, name):
        if name == "status":
            return "" if self.process.poll() is None else str(self.process.returncode)
        return str(self.process.pid) if name == "pid" else super().read(name)


@pytest.fixture
def launch(tmp_path):
    launchers = []

    def start(*arguments, **variables):
        launchers.append(Launcher(tmp_path, arguments, variables))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.process.kill()
        launcher.process.wait()


def is_running(pid):
    """False for a zombie too, which a container without an init process keeps for ever."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


linux_only = pytest.mark.skipif(not os.path.exists("/proc/net/tcp"), reason="servers are private only on Linux")
