import shutil

import pytest

from pipestages.run.storage.history import read_history
from pipestages.run.storage.reading import saved_config
from tests.run.conftest import assert_same_weights


@pytest.fixture
def halfway(workspace, trained):
    """A folder in which the run has reached step 3."""
    shutil.copytree(trained.folder / "out" / "ckpt-3", "out/ckpt-3")
    return workspace


def test_three_and_three_steps_equal_six_bit_for_bit(workspace, trained):
    assert workspace.run("train", "--stop-after", "3") == 0
    assert (workspace.results()["steps"], workspace.results()["finished"]) == (3, False)
    assert workspace.run("train") == 0
    assert_same_weights(workspace.weights(), trained.weights())
    assert read_history(workspace.folder / "out") == read_history(trained.folder / "out")


def test_resume_is_exact_with_replicas_a_loss_scale_and_several_steps_in_a_call(workspace):
    settings = {"replicas": 2, "dynamic_scale": True, "device_iterations": 2, "optimizer": "sgd", "nan_at": 4}
    assert workspace.run("train", output="whole", **settings) == 0
    for _ in range(2):
        assert workspace.run("train", "--stop-after", "3", **settings) == 0
    assert_same_weights(workspace.weights(), workspace.weights("whole"))
    assert workspace.results()["skipped_steps"] == 1


def test_another_layout_resumes_to_rounding(halfway, trained):
    assert halfway.run("train", device_mapping="0,0", pipeline_schedule="sequential", enable_recomputation=True) == 0
    assert_same_weights(halfway.weights(), trained.weights(), tolerance=1e-6)


def test_a_contradicting_config_is_refused_with_the_keys_that_differ(halfway, capsys):
    assert halfway.run("train", seed=1, lr=0.5, num_train_steps=9) == 2
    assert "seed was 0 and is now 1; rate was 0.05 and is now 0.5. " in capsys.readouterr().err
    assert halfway.checkpoints() == ["ckpt-3"]


def test_a_finished_run_is_left_as_it_is(halfway, capsys):
    assert halfway.run("train", num_train_steps=2) == 0
    assert "nothing to train" in capsys.readouterr().out
    assert halfway.results()["steps"] == 3 and halfway.results()["samples_per_second"] > 0


def test_restore_dir_resumes_into_another_folder(workspace, trained):
    assert workspace.run("train", restore_dir=trained.folder / "out" / "ckpt-3") == 0
    assert_same_weights(workspace.weights(), trained.weights())


def test_a_damaged_newest_checkpoint_costs_only_its_own_steps(workspace, trained, capsys):
    shutil.copytree(trained.folder / "out", "out")
    (workspace.folder / "out" / "ckpt-6" / "model.ckpt.data-00000-of-00001").write_bytes(b"")
    assert workspace.run("train") == 0
    warnings = capsys.readouterr().err
    assert "ckpt-6 is damaged" in warnings and "reached step 6, but nothing after step 3" in warnings
    assert_same_weights(workspace.weights(), trained.weights())
    assert read_history(workspace.folder / "out") == read_history(trained.folder / "out")


def test_another_programs_checkpoints_are_not_written_over(workspace, trained, capsys):
    shutil.copytree(trained.folder / "out" / "ckpt-3", "out")
    assert workspace.run("train") == 2
    assert "did not write" in capsys.readouterr().err


def test_the_saved_config_is_found_from_any_name_of_a_checkpoint(trained):
    for name in ("out", "out/ckpt-3", "out/ckpt-3/model.ckpt"):
        assert saved_config(str(trained.folder / name))["width"] == 8
    assert saved_config(str(trained.folder)) is None


def test_a_resumed_run_keeps_its_kernels_unless_the_config_or_the_machine_changes(workspace, monkeypatch):
    def kernels_after_a_step(**settings):
        assert workspace.run("train", "--stop-after", "1", **settings) == 0
        return workspace.results()["training"]["kernels"]

    first = kernels_after_a_step(kernels="matmul=transposed threads=3")
    assert "matmul=transposed" in first and "threads=3" in first
    assert kernels_after_a_step() == first
    assert "threads=5" in kernels_after_a_step(kernels="{threads: 5}")
    monkeypatch.setattr("pipestages.base.machine.processor", lambda: "another")
    assert "threads=5" not in kernels_after_a_step()
