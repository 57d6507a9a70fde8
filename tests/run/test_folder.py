"""Whose files and whose weights a command touches."""

import shutil
from pathlib import Path

import pytest

from pipestages.cli.main import main
from pipestages.run.storage import folder
from pipestages.tfcompat import tf
from tests.run import toy


@pytest.mark.parametrize(
    "command, name",
    [
        ("train", "results.json"),
        ("train", "history.jsonl"),
        ("train", "checkpoint"),
        ("train", "ckpt-7/weights.pt"),
        ("eval", "results.json"),
        ("predict", "predictions.npz"),
        ("export", "saved_model/saved_model.pb"),
    ],
)
def test_another_programs_files_are_left_alone(workspace, capsys, command, name):
    file = Path("out", name)
    file.parent.mkdir(parents=True)
    file.write_text('{"mine": 1}')
    for _ in range(2):  # A refusal must not leave a mark that lets the next attempt by.
        assert workspace.run(command, generated_data=True) == 2
        assert f"{name.split('/')[0]} exists" in capsys.readouterr().err
    assert file.read_text() == '{"mine": 1}'


def test_a_benchmarks_results_are_left_alone(workspace):
    with folder.locked(Path("out")):
        folder.write_json(Path("out", folder.RESULTS), {"command": "bench"})
    assert workspace.run("train") == 2
    assert workspace.results()["command"] == "bench"


def test_a_runs_own_damaged_results_do_not_stop_it(workspace, trained):
    shutil.copytree(trained.folder / "out", "out")
    Path("out", folder.RESULTS).write_text("{")
    assert workspace.run("train") == 0


def test_a_variable_that_is_not_set_does_not_become_a_folder(workspace, capsys, monkeypatch):
    monkeypatch.delenv("RUNS", raising=False)
    assert main(["train", "toy.yml", "--set", "save_path=$RUNS/toy"]) == 2
    assert "$RUNS is not set" in capsys.readouterr().err and not Path("$RUNS").exists()


@pytest.mark.parametrize("command", ["train", "eval"])
def test_restore_dir_is_never_passed_over_in_silence(workspace, trained, capsys, command):
    shutil.copytree(trained.folder / "out", "out")
    assert workspace.run(command, restore_dir="out/ckpt-3") == 2
    assert "two sets of weights" in capsys.readouterr().err


def test_the_same_command_with_restore_dir_goes_on_in_its_own_folder(workspace, trained):
    shutil.copytree(trained.folder / "out" / "ckpt-3", "old")
    assert workspace.run("train", restore_dir="old") == 0
    for restore_dir in ("./old", "out"):
        assert workspace.run("train", restore_dir=restore_dir) == 0
        assert workspace.results()["steps"] == 6


def test_training_a_finished_run_again_keeps_its_scores(workspace, trained):
    shutil.copytree(trained.folder / "out", "out")
    assert workspace.run("train", validation=False) == 0
    assert workspace.results()["evaluated"] and workspace.results()["metrics"] == trained.results()["metrics"]


def test_predict_does_not_take_over_the_scores_of_other_weights(workspace, trained):
    other = {**trained.results(), "training": {"metrics": {"loss": 9.0}}}
    Path("out").mkdir()
    folder.write_json(Path("out", folder.RESULTS), other)
    assert workspace.run("predict", restore_dir=trained.folder / "out") == 0
    assert (workspace.results()["metrics"], workspace.results()["evaluated"]) == ({}, False)


def test_random_weights_are_announced(workspace, capsys):
    assert workspace.run("eval", generated_data=True) == 0
    assert "random ones are used" in capsys.readouterr().err


def test_a_lack_of_memory_is_one_line(workspace, capsys, monkeypatch):
    def petabytes(self, start, sound=toy.Toy.train_data):
        def enlarged(row):
            rows = 2**50 + tf.cast(row["index"][0], tf.int64)
            return {**row, "x": tf.fill(tf.stack([rows, 4]), 0.0)}

        return sound(self, start).take(1).map(enlarged)  # the allocator waits ten seconds before each refusal

    monkeypatch.setattr(toy.Toy, "train_data", petabytes)
    assert workspace.run("train") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Out of memory" in line and "micro_batch_size" in line


@pytest.mark.parametrize("config, hint", [(".", "goes after --output"), ("seed=1", "its own --set")])
def test_a_folder_or_a_setting_in_the_configs_place_is_explained(workspace, capsys, config, hint):
    assert main(["eval", config]) == 2
    assert hint in capsys.readouterr().err


def test_a_key_that_is_not_set_is_the_runs_own_and_one_that_is_set_is_obeyed(workspace, capsys):
    assert workspace.run("train", width=5, validation=True, num_train_steps=1) == 0
    scores = workspace.results()["metrics"]
    assert workspace.run("eval", rate=1) == 0
    assert (workspace.results()["metrics"], workspace.results()["config"]["width"]) == (scores, 5)
    assert "departs from that of training: rate was 0.05 and is now 1.0." in capsys.readouterr().err


@pytest.mark.parametrize("command", ["eval", "export"])
def test_weights_that_lack_a_layer_are_not_scored_or_exported(workspace, trained, capsys, monkeypatch, command):
    monkeypatch.setattr(toy.Toy, "initial_weights", lambda self, shapes: {"hidden": trained.weights()["hidden"]})
    assert workspace.run(command, init_checkpoint="backbone") == 2
    assert "backbone lacks head, which would be random" in capsys.readouterr().err
    assert [path.name for path in Path("out").iterdir()] == [".lock"]
