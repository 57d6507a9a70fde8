"""`pipestages launch`. All but the last test launch scripts that load no TensorFlow."""

import json
import os
import re
import signal
import sys

import pytest

from pipestages.cli.main import main
from pipestages.cluster.exits import WORKER_LOST
from pipestages.run.storage.reading import read_weights
from tests.cluster.conftest import is_running, linux_only
from tests.cluster.forks import wait_for
from tests.run.conftest import assert_same_weights

pytestmark = linux_only

SCRIPT = """
import json, os, signal, subprocess, sys, time
index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved") or 143))
child = subprocess.Popen(["sleep", "600"])
os.write(2, b"not text: \\xff\\n")
print(json.dumps({"pids": [os.getpid(), child.pid], "cores": list(os.sched_getaffinity(0)), **os.environ}))
while not os.path.exists("go"):
    time.sleep(0.01)
print("no line end", end="")
sys.exit(int(sys.argv[1 + index]))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return "script.py"


def reports(launcher, workers=2):
    """What each worker has said of itself."""
    for index in range(workers):
        launcher.await_line(f"[worker {index}] {{")
    return [json.loads(text) for _, text in sorted(re.findall(r"\[worker (\d)] ({.*})", launcher.read("stdout")))]


def assert_none_is_left(workers):
    wait_for(lambda: not any(is_running(pid) for worker in workers for pid in worker["pids"]))


def test_workers_get_their_own_cores_and_gpus_the_options_and_labels(launch, script, tmp_path):
    flags = ["--workers", 2, "--trusted-network", "--worker-timeout", 7]
    launcher = launch(*flags, script, 0, 0, CUDA_VISIBLE_DEVICES="4,5,6")
    first, second = workers = reports(launcher)
    (tmp_path / "go").touch()
    assert launcher.wait() == 0
    cores = sorted(os.sched_getaffinity(0))
    assert sorted(first["cores"] + second["cores"]) == (cores if len(cores) > 1 else cores * 2)
    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["4", "5,6"]
    assert (second["PIPESTAGES_TRUSTED_NETWORK"], second["PIPESTAGES_WORKER_TIMEOUT"]) == ("True", "7.0")
    assert "[worker 0] no line end\n" in launcher.read("stdout") and "[worker 1] not text" in launcher.read("stderr")
    assert_none_is_left(workers)


@pytest.mark.parametrize("number, status", [(signal.SIGTERM, 143), (signal.SIGKILL, -9), (signal.SIGHUP, -1)])
def test_nothing_outlives_the_launcher_not_even_a_stopped_worker(launch, script, number, status):
    launcher = launch("--workers", 2, "--max-restarts", 1, script, 0, 0)
    workers = reports(launcher)
    os.kill(workers[1]["pids"][0], signal.SIGSTOP)
    launcher.send_signal(number)
    if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("these tests run under nohup")
    assert launcher.wait() == status
    assert ("[worker 0] saved" in launcher.read("stdout")) == (number == signal.SIGTERM)
    assert_none_is_left(workers)


@pytest.mark.parametrize("status, starts", [(2, 1), (WORKER_LOST, 3)])
def test_only_a_lost_worker_is_worth_a_restart(launch, script, tmp_path, status, starts):
    (tmp_path / "go").touch()
    launcher = launch("--workers", 2, "--max-restarts", 2, script, status, status)
    assert launcher.wait() == status
    assert launcher.read("stdout").count("[worker 0] {") == starts


def test_without_workers_it_restarts_this_hosts_task(launch, script, tmp_path):
    (tmp_path / "go").touch()
    launcher = launch("--max-restarts", 1, script, 0, WORKER_LOST, TF_CONFIG='{"task": {"index": 1}}')
    assert launcher.wait() == WORKER_LOST
    assert launcher.read("stdout").count("no line end") == 2


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("train", "needs --workers N"),
        ("--workers 0 train", "from 1 to 256"),
        ("--workers 2", "required: COMMAND."),
        ("--workers 2 trian", "Did you mean 'train'"),
        ("--workers 2 absent.py", "no script absent.py"),
        ("--workers 2 train --nonsense", "unrecognized arguments: --nonsense"),
        ("--workers 2 train --stop-after 3 --max-restarts 1", "count afresh"),
        ("--workers 2 train --worker-timeout soon", "expected a number"),
    ],
)
def test_a_mistake_is_one_message(arguments, message, capsys):
    assert main(["launch", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_system_that_cannot_keep_servers_private_is_refused_unless_it_is_trusted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    script = tmp_path / "script.py"
    script.write_text("print('ran')")
    assert main(["launch", "--workers", "2", str(script)]) == 2
    out, err = capsys.readouterr()
    assert out == "" and "--trusted-network" in err
    assert main(["launch", "--workers", "2", "--trusted-network", str(script)]) == 0
    assert "[worker 0] ran" in capsys.readouterr().out


@pytest.mark.thorough
def test_a_run_that_loses_a_worker_four_times_ends_with_the_weights_of_an_undisturbed_one(forker, hosts, tmp_path):
    harms = {
        "before-the-session": (1, signal.SIGKILL),
        "mid-step": (1, signal.SIGKILL),
        "mid-checkpoint": (0, signal.SIGKILL),
        "between-steps": (1, signal.SIGSTOP),
    }
    (tmp_path / "toy.yml").write_text("model: tests.cluster.holding:Holding\nsteps_per_ckpts: 2\n")
    train = ["train", str(tmp_path / "toy.yml"), "--output", "out"]
    options = ["--workers", "2", "--worker-timeout", "12", "--start-timeout", "200", *train, "--max-restarts", "4"]
    launcher = forker.start(
        tmp_path / "launcher", ["tests.cluster.quick_launch", *options], {"HOLD_AT": " ".join(harms)}
    )
    undisturbed, _ = hosts(2, "pipestages", *train)
    victims = []
    for moment, (index, number) in harms.items():
        launcher.await_line(f"[worker 0] holding {moment}")
        victims.append(int(launcher.read(f"worker{index}")))
        os.kill(victims[-1], number)
        (launcher.folder / moment).touch()
    assert (launcher.wait(), undisturbed.wait()) == (0, 0), launcher.read("stderr")
    losses = re.findall(r"\[worker (\d)] pipestages: worker (\d) \(.*?\) has (\w+)", launcher.read("stderr"))
    assert losses == [("0", "1", "died"), ("0", "1", "died"), ("1", "0", "died"), ("0", "1", "not")]
    assert re.findall(r"Resuming from out/ckpt-(\d)", launcher.read("stdout")) == ["2", "2", "4"]
    assert "Traceback" not in launcher.read("stderr") and not any(map(is_running, victims))
    assert_same_weights(read_weights(str(launcher.folder / "out")), read_weights(str(undisturbed.folder / "out")))
    assert json.loads(launcher.read("out/results.json"))["evaluated"]
