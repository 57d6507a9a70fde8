"""Signals, kills, a full disk and export, with real processes."""

import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.run import toy
from tests.run.conftest import assert_same_weights
from tests.run.test_commands import plain_logits

LOAD_WITHOUT_PIPESTAGES = """
import sys
sys.modules["pipestages"] = None
import numpy as np
import tensorflow.compat.v1 as tf

with tf.Session(graph=tf.Graph()) as session:
    signature = tf.saved_model.load(session, ["serve"], "out/saved_model").signature_def["serving_default"]
    feeds = {signature.inputs["x"].name: np.load("x.npy")}
    np.save("logits.npy", session.run(signature.outputs["logits"].name, feeds))
"""


def start_and_hold(workspace, step, **settings):
    """A training process that has done `step` steps, and waits for the file `go`."""
    process = workspace.start("train", wait_at=step, **settings)
    assert "waiting\n" in iter(process.stdout.readline, ""), process.stderr.read()
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_quietly(workspace, trained, number):
    process = start_and_hold(workspace, 1)
    process.send_signal(number)
    process.send_signal(number)
    (workspace.folder / "go").touch()
    out, err = process.communicate()
    assert (process.returncode, err) == (128 + number, "")
    assert "Saved step 2 of 6" in out and workspace.results()["steps"] == 2
    assert workspace.run("train") == 0
    assert_same_weights(workspace.weights(), trained.weights())


def test_a_running_process_holds_the_folder_and_a_killed_one_costs_only_the_unsaved_steps(workspace, trained, capsys):
    process = start_and_hold(workspace, 5, steps_per_ckpts=3)
    for command in ("train", "eval"):
        assert workspace.run(command) == 2
        assert "Another run is writing" in capsys.readouterr().err
    process.kill()
    process.wait()
    assert workspace.run("train") == 0
    assert "reached step 5, but nothing after step 3" in capsys.readouterr().err
    assert_same_weights(workspace.weights(), trained.weights())


def test_a_full_disk_is_one_message_and_spares_the_last_checkpoint(workspace, trained):
    def fail_writes_past_500_bytes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    shutil.copytree(trained.folder / "out" / "ckpt-3", "out/ckpt-3")
    process = workspace.start("train", preexec_fn=fail_writes_past_500_bytes)
    (message,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert "at step 6: File too large. The last good checkpoint is" in message
    assert workspace.checkpoints() == ["ckpt-3"] and not list(workspace.folder.glob("out/*partial*"))
    assert workspace.run("train") == 0
    assert_same_weights(workspace.weights(), trained.weights())


def test_the_saved_model_loads_without_pipestages_for_any_batch_size(workspace, trained):
    assert workspace.run("export", restore_dir=trained.folder / "out" / "ckpt-3") == 0
    assert workspace.run("export", restore_dir=trained.folder / "out") == 0
    np.save("x.npy", toy.FEATURES)
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_PIPESTAGES], check=True)
    np.testing.assert_allclose(np.load("logits.npy"), plain_logits(trained.weights()), atol=1e-5)
