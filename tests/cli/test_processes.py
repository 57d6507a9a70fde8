"""Signals, kills, a full disk and export, with real processes."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.test_commands import plain_logits
from tests.cluster.forks import environment
from tests.run import toy
from tests.run.conftest import assert_same_weights


@pytest.fixture
def train(workspace, forker):
    """Starts training in a process that has TensorFlow loaded already."""
    processes = []

    def start(module="pipestages", **settings):
        arguments = [module, *workspace.arguments("train", **settings)]
        processes.append(forker.start(workspace.folder / f"process{len(processes)}", arguments, {}))
        return processes[-1]

    yield start
    for process in processes:
        if not process.read("status"):
            process.send_signal(signal.SIGKILL)


@pytest.mark.thorough
def test_ctrl_c_saves_and_nothing_reaches_standard_error_even_as_tensorflow_loads(workspace, trained):
    command, variables = [sys.executable, "-m", "pipestages", *workspace.arguments("train", wait_at=1)], environment()
    del variables["TF_CPP_MIN_LOG_LEVEL"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "universal_newlines": True}
    with subprocess.Popen(command, env=variables, **pipes) as process:
        try:
            assert "waiting\n" in iter(process.stdout.readline, ""), process.stderr.read()
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGINT)
        finally:
            (workspace.folder / "go").touch()
        out, err = process.communicate()
    assert (process.returncode, err) == (128 + signal.SIGINT, "")
    assert "Saved step 2 of 6" in out and workspace.results()["steps"] == 2
    assert workspace.run("train") == 0
    assert_same_weights(workspace.weights(), trained.weights())


def test_sigterm_saves_too(workspace, train):
    process = train(wait_at=1)
    process.await_line("waiting")
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGTERM)
    (process.folder / "go").touch()
    assert (process.wait(), process.read("stderr")) == (128 + signal.SIGTERM, "")
    assert workspace.checkpoints() == ["ckpt-2"] and workspace.results()["steps"] == 2


def test_a_running_process_holds_the_folder_and_a_killed_one_costs_only_the_unsaved_steps(
    workspace, train, trained, capsys
):
    process = train(wait_at=5, steps_per_ckpts=3)
    process.await_line("waiting")
    for command in ("train", "eval"):
        assert workspace.run(command) == 2
        assert "Another run is writing" in capsys.readouterr().err
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert workspace.run("train") == 0
    assert "reached step 5, but nothing after step 3" in capsys.readouterr().err
    assert_same_weights(workspace.weights(), trained.weights())


def test_a_full_disk_is_one_message_and_spares_the_last_checkpoint(workspace, train, trained):
    shutil.copytree(trained.folder / "out" / "ckpt-3", "out/ckpt-3")
    process = train("tests.cli.small_disk")
    assert process.wait() == 1
    (message,) = process.read("stderr").splitlines()
    assert "at step 6: File too large. The last good checkpoint is" in message
    assert workspace.checkpoints() == ["ckpt-3"] and not list(workspace.folder.glob("out/*partial*"))
    assert workspace.run("train") == 0
    assert_same_weights(workspace.weights(), trained.weights())


def test_the_saved_model_loads_without_pipestages_for_any_batch_size(workspace, trained, forker):
    assert workspace.run("export", restore_dir=trained.folder / "out" / "ckpt-3") == 0
    assert workspace.run("export", restore_dir=trained.folder / "out") == 0
    np.save("x.npy", toy.FEATURES)
    process = forker.start(workspace.folder / "process", ["tests.cli.serve", str(workspace.folder)], {})
    assert process.wait() == 0, process.read("stderr")
    np.testing.assert_allclose(np.load("logits.npy"), plain_logits(trained.weights()), atol=1e-5)
