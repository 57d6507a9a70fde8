"""What the first release wrote opens whole, and its runs go on as they would have."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipestages as ps
from pipestages.cli.bench.comparison import read_earlier
from pipestages.cli.main import main
from pipestages.run.job import load_job
from pipestages.run.storage.checkpoints import read_checkpoint
from pipestages.run.storage.folder import read_results
from pipestages.run.storage.history import read_history
from pipestages.run.storage.reading import read_weights
from pipestages.tfcompat import IS_TF1, tf

STORED = Path(__file__).with_name("version1")
RUNS = ["toy", "frozen", "planned", "resnet", "bert"]


@pytest.fixture
def run(tmp_path, monkeypatch, no_loss_curve):
    """Runs a command on a copy of a stored run."""
    shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    shared = ["configs.yml", "--set", "steps_per_tensorboard=0"]
    return lambda command, name, *more: main([command, *shared, "--name", name, "--output", name, *more])


def load(path):
    return json.loads(Path(path).read_text())


def assert_holds(new, old, place=""):
    """Every field of `old` is still written, with the same kind of value."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{place}/{key}"
            assert_holds(new[key], value, f"{place}/{key}")
    elif isinstance(old, list) and old:
        assert_holds(new[0], old[0], f"{place}[0]")
    elif old is not None:
        assert isinstance(new, (int, float) if isinstance(old, float) else type(old)), place


@pytest.mark.parametrize("name", [*RUNS, "bottleneck"])
def test_a_checkpoint_opens_whole(name):
    checkpoint, record = read_checkpoint(STORED / name / "ckpt-3"), load(STORED / name / "ckpt-3" / "record.json")
    assert (checkpoint.step, checkpoint.config, checkpoint.training) == (3, record["config"], record["training"])
    reader = tf.train.load_checkpoint(checkpoint.prefix)
    expected = {variable: reader.get_tensor(variable) for variable in reader.get_variable_to_shape_map()}
    np.testing.assert_equal(read_weights(str(STORED / name)), expected)
    assert read_results(STORED / name) == load(STORED / name / "results.json")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_would_have(run, name):
    assert run("train", name) == 0
    losses = [row["loss"] for row in read_history(Path(name))]
    draws_otherwise = IS_TF1 and name in ("toy", "bert")  # the files were written on TensorFlow 2, with dropout
    assert len(losses) == 6
    if not draws_otherwise:
        np.testing.assert_allclose(losses, load(STORED / name / "losses.json"), rtol=1e-5)
    assert_holds(
        load(Path(name, "ckpt-6", "record.json"))["config"], load(STORED / name / "ckpt-3" / "record.json")["config"]
    )


@pytest.mark.parametrize("stops", [[], pytest.param(["6"], marks=pytest.mark.thorough)], ids=["once", "twice"])
def test_a_resnet_keeps_its_units_its_lars_decays_and_the_timing_of_its_rate(run, stops):
    for steps in stops:  # The second time, it resumes from a checkpoint of today's.
        assert run("train", "bottleneck", "--stop-after", steps) == 0
    assert run("train", "bottleneck") == 0
    losses = [row["loss"] for row in read_history(Path("bottleneck"))]
    np.testing.assert_allclose(losses, load(STORED / "bottleneck" / "losses.json"), rtol=1e-5)
    before, after = (load(Path("bottleneck", name, "record.json"))["config"] for name in ("ckpt-3", "ckpt-18"))
    assert after == {**after, **before}
    assert set(read_weights("bottleneck")) == set(read_weights(str(STORED / "bottleneck")))


@pytest.mark.thorough
def test_padded_shortcuts_score_alike_as_a_run_and_as_initial_weights(run):
    assert run("eval", "bottleneck") == 0
    assert run("eval", "bottleneck", "--output", "other", "--set", "init_checkpoint=bottleneck") == 0
    assert load("other/results.json")["metrics"] == pytest.approx(load("bottleneck/results.json")["metrics"])


@pytest.mark.parametrize(
    "given, saved, kept",
    [
        ({"weight_decay": 0.1, "lars_weight_decay": 0}, {"weight_decay": 0.1}, {"lars_weight_decay": 0}),
        ({"lars_weight_decay": 0.1}, {}, {"lars_weight_decay": 0.1, "weight_decay": 1e-6}),
        ({}, {"weight_decay": 0.1, "lars_weight_decay": 0.1}, {"weight_decay": 0, "lars_weight_decay": 1e-6}),
        ({"logs_per_epoch": 1, "device_iterations": None}, {"device_iterations": 1}, {"steps_per_rate": 1}),
        ({"steps_per_rate": 6}, {}, {"steps_per_rate": 6}),
        ({}, {"bottleneck_shortcut": "projection"}, {"bottleneck_shortcut": "projection"}),
    ],
)
def test_a_resnet_keeps_only_what_an_earlier_default_gave_it(given, saved, kept):
    model = load_job(str(STORED / "configs.yml"), "bottleneck", [given]).model
    settings = model.kept_settings({**read_checkpoint(STORED / "bottleneck" / "ckpt-3").config, **saved})
    assert {name: settings.get(name, model.config[name]) for name in kept} == kept


def test_slots_of_a_weight_without_a_gradient_are_left_behind(run):
    assert run("train", "frozen") == 0
    before, after = read_weights(str(STORED / "frozen")), read_weights("frozen")
    assert set(before) - set(after) == {"backbone/Adam", "backbone/Adam_1"}
    np.testing.assert_array_equal(after["backbone"], before["backbone"])


def test_saved_cuts_are_used_again(run, capsys):
    assert run("plan", "planned") == 0
    assert "Using the plan in planned" in capsys.readouterr().out
    assert_holds(load("planned/cuts.json"), load(STORED / "planned" / "cuts.json"))
    for name, part in (("cuts.json", "plan"), ("cuts.json", "profile"), ("plan.json", "stages")):
        assert load(Path("planned", name))[part] == load(STORED / "planned" / name)[part]
    assert_holds(load("planned/plan.json"), load(STORED / "planned" / "plan.json"))


def test_predictions_are_the_same(run):
    assert run("predict", "resnet", "--set", "predict_file=stroke.png") == 0
    new, old = load("resnet/predictions.json"), load(STORED / "resnet" / "predictions.json")
    assert_holds(new, old)
    assert new["predictions"][0]["label"] == old["predictions"][0]["label"]
    assert new["predictions"][0]["probability"] == pytest.approx(old["predictions"][0]["probability"], rel=1e-5)
    assert_holds(load("resnet/results.json"), load(STORED / "resnet" / "results.json"))


def test_verify_keeps_its_fields(run):
    assert run("verify", "toy") == 0
    assert_holds(load("toy/verify.json"), load(STORED / "toy" / "verify.json"))


def test_a_benchmark_can_be_compared_with():
    assert list(read_earlier(str(STORED / "bench")).values()) == load(STORED / "bench" / "results.json")["runs"]


@pytest.mark.parametrize("name, autocast", [("policy.json", "bfloat16"), ("policy.yml", "float16")])
def test_a_precision_policy_loads(name, autocast):
    assert ps.PrecisionPolicy.load(STORED / name) == ps.PrecisionPolicy.parse(autocast)
