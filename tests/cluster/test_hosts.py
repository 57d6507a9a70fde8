"""The ordinary command, or an ordinary script, on each host of a cluster."""

import json
import shutil
import signal
import socket

import numpy as np
import pytest

from pipestages.cli.main import main
from pipestages.cluster.exits import WORKER_LOST
from pipestages.cluster.ports import reserved_ports
from pipestages.run.storage.reading import read_weights
from tests.cluster import programs
from tests.cluster.conftest import PATIENT, linux_only
from tests.cluster.servers import DEVICES
from tests.run.conftest import assert_same_weights

pytestmark = linux_only
PROGRAMS = programs.__name__


def statuses(processes):
    return [process.wait() for process in processes]


@pytest.fixture
def dead_proxy():
    with reserved_ports(1) as (port,):
        yield f"http://127.0.0.1:{port}"


def test_a_script_and_an_estimator_give_the_results_of_one_process(hosts, dead_proxy, tmp_path, monkeypatch):
    chief, other = workers = hosts(2, PROGRAMS, "devices", "estimator", "pipeline", http_proxy=dead_proxy)
    monkeypatch.chdir(tmp_path)
    pipeline, estimator = programs.pipeline(), programs.estimator()
    assert statuses(workers) == [0, 0], chief.read("stderr")
    results = json.loads(chief.read("stdout"))
    assert results["devices"] == DEVICES[:2]
    assert_same_weights(results["estimator"], estimator, 1e-6)
    for task, name in enumerate(["hidden", "head"]):
        device, value = results["pipeline"][name]
        assert f"/task:{task}/" in device
        np.testing.assert_allclose(value, pipeline[name][1], atol=1e-6)
    assert other.read("stdout") == "" and not (other.folder / "model").exists()


def test_a_run_moves_from_one_process_to_three_and_back_and_a_signal_to_any_worker_saves(hosts, tmp_path, monkeypatch):
    monkeypatch.setattr("pipestages.run.training.draw_loss_curve", lambda folder: None)  # slower than the training
    config = tmp_path / "toy.yml"
    config.write_text("model: tests.run.toy:Toy\nvalidation: no\nreplicas: 2\n")
    train = ["train", str(config), "--output"]
    assert main([*train, str(tmp_path / "start"), "--stop-after", "2"]) == 0
    settings = ["--set", f"restore_dir={tmp_path / 'start'}", "--set", "wait_at=3", "--set", "num_train_steps=100000"]
    chief, *others = workers = hosts(3, "pipestages", *train, "out", *settings)
    chief.await_line("waiting")
    others[1].send_signal(signal.SIGTERM)
    (chief.folder / "go").touch()
    assert statuses(workers) == [143] * 3, chief.read("stderr")
    assert [other.read("stderr") for other in others] == ["", ""]
    (notice,) = chief.read("stderr").splitlines()
    assert "no work for /job:worker/task:2" in notice
    assert not any((other.folder / "out").exists() for other in others)
    steps = ["--set", f"num_train_steps={json.loads(chief.read('out/results.json'))['steps'] + 1}"]
    shutil.copytree(chief.folder / "out", tmp_path / "moved")
    assert main([*train, str(tmp_path / "moved"), *steps]) == main([*train, str(tmp_path / "alone"), *steps]) == 0
    assert_same_weights(read_weights(str(tmp_path / "moved")), read_weights(str(tmp_path / "alone")), 1e-5)


def test_a_lost_worker_is_named_on_every_other_and_a_busy_one_is_not(hosts):
    quick = {"PIPESTAGES_WORKER_TIMEOUT": "12", "PIPESTAGES_START_TIMEOUT": "200"}
    absent = hosts(3, PROGRAMS, "idle", absent=[1], PIPESTAGES_START_TIMEOUT="15")
    dead, dead_chief = hosts(3, PROGRAMS, "idle"), hosts(3, PROGRAMS, "idle")
    hung, busy = hosts(3, PROGRAMS, "idle", **quick), hosts(2, PROGRAMS, "busy", **quick)
    for workers, victim, number in [
        (hung, 2, signal.SIGSTOP),
        (dead, 1, signal.SIGKILL),
        (dead_chief, 0, signal.SIGKILL),
    ]:
        workers[0].await_line("joined 3")
        workers.pop(victim).send_signal(number)
    for workers, victim, symptom in [
        (absent, 1, "has not started"),
        (dead, 1, "has died"),
        (dead_chief, 0, "has died"),
        (hung, 2, "has not answered"),
    ]:
        assert statuses(workers) == [WORKER_LOST] * 2
        for message in (worker.read("stderr").splitlines()[-1] for worker in workers):
            assert message.startswith(f"pipestages: worker {victim} (/job:worker/task:{victim} at 127.0.0.1:")
            assert symptom in message and message.count("/job:") == 1
    assert statuses(busy) == [0, 0], busy[0].read("stderr")


def test_a_death_that_breaks_a_save_is_reported_as_the_death(hosts, tmp_path):
    (tmp_path / "toy.yml").write_text("model: tests.cluster.holding:Holding\nsteps_per_ckpts: 2\n")
    chief, other = hosts(2, "pipestages", "train", tmp_path / "toy.yml", "--output", "out", HOLD_AT="mid-checkpoint")
    chief.await_line("holding")
    other.send_signal(signal.SIGKILL)
    other.wait()
    (chief.folder / "mid-checkpoint").touch()
    assert chief.wait() == WORKER_LOST
    (message,) = chief.read("stderr").splitlines()
    assert "worker 1 (" in message and [path.name for path in chief.folder.glob("out/ckpt-*")] == ["ckpt-2"]


@pytest.fixture
def neighbouring_ports():
    """The first of two, both held as `reserved_ports` holds them."""
    while True:
        with reserved_ports(1) as (port,), socket.socket() as holder:
            try:
                holder.bind(("127.0.0.1", port + 1))
            except (OSError, OverflowError):
                continue
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            yield port
            return


def test_tasks_of_slurm_meet_and_share_the_status_of_the_chiefs_mistake(forker, tmp_path, slurm, neighbouring_ports):
    def start(task):
        variables = {**slurm(["node1"], 2, "node1", task), **PATIENT, "PIPESTAGES_PORT": str(neighbouring_ports)}
        return forker.start(tmp_path / str(task), ["pipestages", "train", "absent.yml"], variables)

    chief, other = workers = [start(0), start(1)]
    assert statuses(workers) == [2, 2]
    assert "absent.yml is neither a file" in chief.read("stderr") and other.read("stderr") == ""
    assert "The chief, worker 0 (" in other.read("stdout") and "status 2" in other.read("stdout")
