import json
import shutil

import numpy as np
import pytest
import yaml

from pipestages.cli.main import main
from pipestages.run.storage.history import read_history
from pipestages.tfcompat import tf
from tests.run import toy


def plain_logits(weights):
    return np.tanh(toy.FEATURES @ weights["hidden"]) @ weights["head"]


def plain_loss(weights):
    logits = plain_logits(weights)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(toy.COUNT), toy.LABELS])


def test_train_reports_the_evaluation_of_a_standard_checkpoint(trained):
    results = trained.results()
    assert (results["format_version"], results["steps"], results["finished"]) == (1, 6, True)
    assert results["samples_per_second"] * results["timed_seconds"] == pytest.approx(5 * 6)  # all steps but the first
    assert results["compile_seconds"] > 0
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(str(trained.folder / "out")))
    weights = {name: reader.get_tensor(name) for name in ("hidden", "head")}
    assert results["metrics"]["loss"] == pytest.approx(plain_loss(weights), rel=1e-5)
    assert trained.checkpoints() == ["ckpt-3", "ckpt-6"]


def test_train_writes_scalars_and_a_loss_curve(trained):
    history = read_history(trained.folder / "out")
    assert [row["learning_rate"] for row in history] == [0.05 / step for step in range(1, 7)]
    files = sorted((trained.folder / "out").glob("events.*"))
    events = [event for file in files for event in tf.train.summary_iterator(str(file))]
    scalars = {(value.tag, event.step): value.simple_value for event in events for value in event.summary.value}
    assert [scalars["loss", step] for step in range(1, 7)] == pytest.approx([row["loss"] for row in history])
    assert scalars["eval/loss", 6] == pytest.approx(trained.results()["metrics"]["loss"])
    pytest.importorskip("matplotlib")
    assert (trained.folder / "out" / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("size, count, replicas", [(1, 1, 1), (2, 2050, 3), (50, 2, 2)])
def test_every_example_is_predicted_once_and_in_order(workspace, trained, monkeypatch, size, count, replicas):
    monkeypatch.setattr("pipestages.run.inference._MICRO_BATCHES_PER_CALL", 3)
    shape = {"micro_batch_size": size, "gradient_accumulation_count": count, "replicas": replicas}
    assert workspace.run("predict", restore_dir=trained.folder / "out", **shape) == 0
    predictions = np.load("out/predictions.npz")
    assert predictions["index"].tolist() == list(range(toy.COUNT))
    np.testing.assert_allclose(predictions["logits"], plain_logits(trained.weights()), atol=1e-5)


def test_eval_repeats_the_score_and_predict_keeps_it(workspace, trained):
    shutil.copytree(trained.folder / "out", "out")
    for command in ("eval", "predict"):
        assert workspace.run(command) == 0
        results = workspace.results()
        assert (results["command"], results["steps"], results["examples"]) == (command, 6, toy.COUNT)
        assert results["metrics"] == pytest.approx(trained.results()["metrics"])


def test_init_checkpoint_lists_what_it_loads_and_refuses_a_wrong_shape(workspace, trained, capsys):
    source = trained.folder / "out" / "ckpt-3" / "model.ckpt.index"
    assert workspace.run("eval", init_checkpoint=source) == 0
    assert workspace.results()["metrics"]["loss"] == pytest.approx(plain_loss(trained.weights("out/ckpt-3")), rel=1e-5)
    assert "(3): average, head, hidden\nDropped (6): " in capsys.readouterr().out
    assert workspace.run("eval", init_checkpoint=source, width=9) == 2
    assert "has the shape [8] in init_checkpoint" in capsys.readouterr().err


def test_eval_does_not_choose_between_two_sets_of_weights(workspace, trained, capsys):
    shutil.copytree(trained.folder / "out", "out")
    assert workspace.run("eval", init_checkpoint=trained.folder / "out" / "ckpt-3") == 2
    assert "two sets of weights" in capsys.readouterr().err


def test_plan_prints_a_config_that_reads_back_and_reports_ipu_keys_once(workspace, capsys):
    assert workspace.run("plan", "--no-costs", device_mapping="[1, 0]", stochastic_rounding="yes", replicas=4) == 0
    out, err = capsys.readouterr()
    config, allocation = out.split("\n\n")
    assert yaml.safe_load(config)["device_mapping"] == [1, 0]
    assert [line.split() for line in allocation.splitlines()[1:3]] == [["0", "1", "hidden"], ["1", "0", "head"]]
    assert err.count("stochastic_rounding") == 1
    planned = json.loads((workspace.folder / "out" / "plan.json").read_text())
    assert planned["global_batch_size"] == 24
    (workspace.folder / "toy.yml").write_text(config)
    assert workspace.run("plan", "--no-costs") == 0
    assert json.loads((workspace.folder / "out" / "plan.json").read_text()) == planned


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["trian"], "invalid choice"),
        (["train", "toy.yml", "--stop-after", "0"], "at least 1"),
        (["train", "toy.yml", "--set", "widht=3"], "toy.yml: Unknown key 'widht'. Did you mean 'width'?"),
        (["train", "toy.yml", "--output", "toy.yml"], "it is a file"),
        (["train", "toy.yml", "--set", "restore_dir=nowhere"], "no good pipestages checkpoint"),
        (["eval", "toy.yml"], "no weights in runs/toy"),
        (["plan", "toy.yml", "--set", "model=resnext"], "'resnext' is not supported"),
        (["plan", "toy.yml", "--set", "model="], "no `model` key"),
        (["plan", "toy.yml", "--set", "model=absent.module:Net"], "No module named 'absent'"),
        (["plan", "toy.yml", "--set", "model=tests.run.toy:Tyo"], "has no 'Tyo'"),
        (["plan", "toy.yml", "--set", "model=tests.run.toy:weight"], "not a subclass"),
        (["plan", "toy.yml", "--set", "model=tests.run.toy:Model"], "learning_rate, program, train_data"),
        (["plan", "toy.yml", "--set", "device_mapping=0"], "2 stages, but device_mapping has 1"),
    ],
)
def test_a_users_mistake_is_one_line_and_status_2(workspace, capsys, arguments, message):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(workspace, capsys):
    assert workspace.run("train", nan_at=4, steps_per_ckpts=1) == 1
    assert "diverged by step 3: the loss is nan" in capsys.readouterr().err
    assert workspace.checkpoints() == ["ckpt-1", "ckpt-2"]


def test_weights_that_overflow_under_a_finite_loss_are_not_saved(workspace, capsys):
    assert workspace.run("train", rate="1e39", num_train_steps=1) == 1
    assert "not finite in hidden" in capsys.readouterr().err
    assert workspace.checkpoints() == []


def test_dynamic_loss_scaling_counts_the_skipped_step(workspace):
    assert workspace.run("train", nan_at=4, dynamic_scale=True) == 0
    assert (workspace.results()["steps"], workspace.results()["skipped_steps"]) == (6, 1)
    assert [row["step"] for row in read_history(workspace.folder / "out") if row["loss"] is None] == [3]
    assert workspace.run("train", output="new", init_checkpoint="out", dynamic_scale=True, num_train_steps=1) == 0
    assert workspace.results("new")["skipped_steps"] == 0


def test_bad_data_is_a_users_mistake_and_the_steps_before_it_are_kept(workspace, capsys):
    assert workspace.run("train", bad_data_at=5) == 2
    assert capsys.readouterr().err == "pipestages: toy.csv, row 7: the label is missing.\n"
    assert workspace.checkpoints() == ["ckpt-2"]
