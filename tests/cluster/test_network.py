"""Clusters on hosts that the test makes, out of network namespaces on a bridge."""

import contextlib
import itertools
import json
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from benchmarks.network import PORT
from pipestages.cluster.exits import WORKER_LOST
from pipestages.run.storage.reading import read_weights
from tests.cluster import caller, programs
from tests.cluster.conftest import PATIENT, is_running, linux_only
from tests.cluster.forks import wait_for
from tests.cluster.servers import DEVICES
from tests.run.conftest import assert_same_weights

pytestmark = linux_only
THOROUGH = pytest.mark.thorough
IDLE = [programs.__name__, "idle"]
QUICK = {"PIPESTAGES_WORKER_TIMEOUT": "12", "PIPESTAGES_START_TIMEOUT": "200"}


@pytest.fixture
def run_on(forker, secrets, tmp_path):
    """Starts a module on one host, with the secret, and with a working folder and a temporary folder of its own."""
    numbers, started = itertools.count(), []

    def start(network, host, arguments, **variables):
        folder = tmp_path / f"process{next(numbers)}"
        usual = {"TF_CONFIG": network.tf_config(host), "PIPESTAGES_SECRET_FILE": str(secrets()), "TMPDIR": str(folder)}
        started.append(forker.start(folder, arguments, {**PATIENT, **usual, **variables}, network.pids[host]))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            if not process.read("status"):
                process.send_signal(signal.SIGKILL)


def last_words(process):
    assert process.wait() == WORKER_LOST, process.read("stderr")
    return process.read("stderr").splitlines()[-1]


def ports_of(network, host):
    """Those on which anything listens there."""
    tables = [Path(f"/proc/{network.pids[host]}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}


@pytest.mark.parametrize("trusted, outcome", [("no", "turned away"), pytest.param("yes", "answered", marks=THOROUGH)])
def test_a_caller_without_the_secret_gets_in_only_on_a_trusted_network(network, run_on, trusted, outcome):
    hosts = network(2)
    chief, other = (run_on(hosts, host, IDLE, PIPESTAGES_TRUSTED_NETWORK=trusted) for host in range(2))
    chief.await_line("joined 2")
    calls = [(0, hosts.addresses[1], PORT), (1, "127.0.0.1", PORT)]
    calls += [(1, "127.0.0.2", port) for port in ports_of(hosts, 1) - {PORT}]
    for host, address, port in calls:
        assert subprocess.check_output(hosts.command(host, caller.command(address, port))).decode().strip() == outcome
    relays = psutil.Process(int(other.read("pid"))).children()
    assert len(relays) == (trusted == "no") and len(calls) == 2 + len(relays)
    other.send_signal(signal.SIGKILL)
    assert "worker 1 (/job:worker/task:1 at 192.0.2.2:2222) has died" in last_words(chief)
    wait_for(lambda: not any(is_running(relay.pid) for relay in relays))


@THOROUGH
def test_hosts_that_differ_in_their_secret_say_so(network, run_on, secrets):
    first, second = network(2), network(2)
    ours, theirs = run_on(first, 0, IDLE), run_on(first, 1, IDLE, PIPESTAGES_SECRET_FILE=str(secrets("theirs")))
    private, _ = run_on(second, 0, IDLE), run_on(second, 1, IDLE, PIPESTAGES_TRUSTED_NETWORK="yes")
    for process, other in [(ours, 1), (theirs, 0), (private, 1)]:
        assert re.match(rf"pipestages: worker {other} \(.*\) does not hold this worker's secret", last_words(process))


@THOROUGH
def test_slurm_tasks_meet_on_their_node_and_across_nodes_and_leave_no_socket_behind(network, run_on, slurm, tmp_path):
    hosts, program = network(2), [programs.__name__, "devices"]
    shared = {"TF_CONFIG": "", "TMPDIR": str(tmp_path), "PIPESTAGES_PORT": str(PORT)}
    tasks = [
        run_on(hosts, host, program, **slurm(hosts.addresses, 2, node, task), **shared)
        for host, node in enumerate(hosts.addresses)
        for task in range(2)
    ]
    assert [task.wait() for task in tasks] == [0] * 4, [task.read("stderr") for task in tasks]
    assert json.loads(tasks[0].read("stdout")) == {"devices": DEVICES}
    assert list(tmp_path.glob("pipestages-*/*")) == []


@THOROUGH
def test_each_side_of_a_partition_names_the_other_within_the_time_limit(network, run_on):
    hosts = network(3)
    workers = [run_on(hosts, host, IDLE, **QUICK) for host in range(3)]
    workers[0].await_line("joined 3")
    hosts.partition(2)
    for worker, lost in zip(workers, ["2", "2", "01"]):
        named = re.findall(r"worker (\d) \(.*?\) has not answered for (\d+) s: it hangs, or is cut", last_words(worker))
        assert "".join(index for index, _ in named) == lost and all(int(seconds) < 12 for _, seconds in named)


@THOROUGH
def test_a_run_over_a_bad_link_that_is_cut_ends_with_the_weights_of_an_undisturbed_one(
    network, run_on, hosts, tmp_path
):
    bad = network(2, delay=0.005, loss=0.02, mtu=1500)
    (tmp_path / "toy.yml").write_text("model: tests.cluster.holding:Holding\nsteps_per_ckpts: 2\n")
    train = ["train", str(tmp_path / "toy.yml"), "--output", "out"]
    launch = ["tests.cluster.quick_launch", "--max-restarts", "1", *train]
    chief, _ = launchers = [run_on(bad, host, launch, HOLD_AT="mid-step", **QUICK) for host in range(2)]
    undisturbed, _ = hosts(2, "pipestages", *train)
    chief.await_line("holding mid-step")
    bad.partition(1)
    (chief.folder / "mid-step").touch()
    wait_for(lambda: all("Restart 1" in each.read("stderr") or each.read("status") for each in launchers))
    bad.heal()
    assert [each.wait() for each in (*launchers, undisturbed)] == [0, 0, 0], chief.read("stderr")
    for launcher, other in zip(launchers, "10"):
        assert re.findall(r"worker (\d) \(.*?\) has not answered", launcher.read("stderr")) == [other]
    assert "Resuming from out/ckpt-2" in chief.read("stdout") and bad.retransmissions(0) > 0
    assert_same_weights(read_weights(str(chief.folder / "out")), read_weights(str(undisturbed.folder / "out")))
