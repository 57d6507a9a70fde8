import json

import numpy as np
import pytest

from pipestages.cli.main import main
from pipestages.errors import UserError
from pipestages.planner.search.plans import Plan
from pipestages.run import Mode, saved_plan, training
from pipestages.run.job import load_job, load_model
from pipestages.run.runner import Runner, fresh_graph
from pipestages.run.storage.reading import read_weights
from pipestages.schedule import PipelineSchedule

SETTINGS = {"model": "tests.planner.model:Lopsided", "micro_batch_size": 64, "gradient_accumulation_count": 4}
AUTO = {**SETTINGS, "pipeline_splits": "auto"}


def run(folder, command, *flags, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**SETTINGS, "num_train_steps": 2, "validation": False, **settings}))
    return main([command, str(folder / "config.json"), "--output", str(folder), *flags])


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    assert run(folder, "plan", "--measure", pipeline_splits="auto", pipeline_schedule="Interleaved") == 0
    return folder


@pytest.fixture
def saved(measured, tmp_path):
    """A folder whose saved plan is one that no search would choose."""
    content = json.loads((measured / "cuts.json").read_text())
    stages = [["embed"], ["light", "heavy"], ["project"]]
    content["plan"].update(stages=stages, devices=[0, 1, 0], schedule="GPipe", recompute=[False, True, False])
    content["settings"]["pipeline_schedule"] = None
    (tmp_path / "cuts.json").write_text(json.dumps(content))
    return tmp_path


def test_measure_writes_the_times_a_picture_and_a_trace_with_a_row_for_each_device(measured):
    planned = json.loads((measured / "plan.json").read_text())
    assert planned["prediction"]["step_time"] > 0 and len(planned["measured_step_times"]) == 5
    events = json.loads((measured / "trace.json").read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert sorted(rows.values()) == ["device 0", "device 1"]
    first = sorted((e for e in events if e["ph"] == "X" and rows[e["tid"]] == "device 0"), key=lambda e: e["ts"])
    order = [event["name"].split()[-1] + str(event["args"].get("micro_batch", "")) for event in first]
    assert order == ["F0", "F1", "BW0", "F2", "BW1", "F3", "BW2", "BW3", "update"]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in zip(first, first[1:]))
    pytest.importorskip("matplotlib")
    assert (measured / "schedule.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_and_its_resumption_use_the_saved_plan_and_train_the_same_weights(saved, monkeypatch, capsys):
    monkeypatch.setattr(training, "draw_loss_curve", lambda folder: None)
    monkeypatch.delattr(saved_plan, "profile_model")
    for flags in (["--stop-after", "1"], []):
        assert run(saved, "train", *flags, pipeline_splits="auto") == 0
        assert "Schedule: GPipe" in capsys.readouterr().out
    assert run(saved, "predict", pipeline_splits="auto") == 0
    assert run(saved / "by-hand", "train") == 0
    automatic, by_hand = read_weights(str(saved)), read_weights(str(saved / "by-hand"))
    for name in by_hand:
        np.testing.assert_allclose(automatic[name], by_hand[name], rtol=1e-5, atol=1e-7, err_msg=name)


def test_train_plans_and_saves_and_a_changed_limit_plans_afresh(saved, monkeypatch, capsys):
    monkeypatch.setattr(training, "draw_loss_curve", lambda folder: None)
    assert run(saved, "train", pipeline_splits="AUTO", shards=1) == 0
    assert "was made for another shards" in capsys.readouterr().out
    assert json.loads((saved / "cuts.json").read_text())["plan"]["stages"] == [["embed", "light", "heavy", "project"]]


def test_restore_dir_brings_its_plan(saved):
    model = load_model(AUTO, {"restore_dir": str(saved)})
    assert saved_plan.load_plan(model, saved / "new") and model.plan.devices == (0, 1, 0)


@pytest.mark.parametrize(
    "old, new", [('"plan"', '"nalp"'), ("GPipe", "Pipe"), ('["embed"], ', ""), ('["project"]', '["x"]'), ("{", "[")]
)
def test_a_damaged_plan_is_named(saved, old, new):
    (saved / "cuts.json").write_text((saved / "cuts.json").read_text().replace(old, new, 1))
    with pytest.raises(UserError, match="cuts.json cannot be used.*Delete it"):
        saved_plan.load_plan(load_model(AUTO), saved)


def test_a_large_model_is_only_estimated_and_that_plan_is_not_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(saved_plan, "_QUICK_BYTES", 0)
    monkeypatch.delattr(saved_plan, "measure")
    monkeypatch.setattr("pipestages.planner.picture.draw", lambda *arguments: False)
    assert run(tmp_path, "plan", pipeline_splits="auto", gradient_accumulation_count=100) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("rough estimates", "stash", "Bubble", "32 of its 100", "device 1  ."))
    assert not (tmp_path / "cuts.json").exists()


def test_a_merge_that_does_not_divide_the_profiled_count_is_still_planned(tmp_path, capsys):
    assert run(tmp_path, "plan", gradient_accumulation_count=3, merge_weight_gradients=3) == 0
    assert "Predicted step" in capsys.readouterr().out


def test_plan_shows_the_stages_without_data(tmp_path, capsys):
    assert run(tmp_path, "plan", fault="no_data", device_memory="1GB") == 0
    out, err = capsys.readouterr()
    assert "heavy, project" in out and "left out. rows.csv is missing" in err and "device_memory has no effect" in err


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"device_memory": "100kB"}, "the device with heavy to project needs"),
        ({"device_memory": "lots"}, "a size such as"),
        ({"fault": "own_cuts"}, "automatic_assignment"),
    ],
)
def test_mistakes_are_explained(tmp_path, monkeypatch, capsys, settings, message):
    monkeypatch.setattr(saved_plan, "_QUICK_BYTES", 0)
    assert run(tmp_path, "plan", pipeline_splits="auto", **settings) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("text, size", [("1.5GiB", 3 << 29), ("900 mb", 9 * 10**8), (4096, 4096), ("2e9", 2 * 10**9)])
def test_sizes_as_people_write_them(text, size):
    assert load_model(AUTO, {"device_memory": text}).config["device_memory"] == size


@pytest.mark.parametrize("name, first", [("digits", "stage0"), ("bert-tiny", "emb")])
def test_the_bundled_models_take_a_plan_in_place_of_their_own_cuts(name, first, caplog):
    settings = {"pipeline_splits": "auto", "init_checkpoint": None}
    model = load_job(name, overrides=[settings]).model
    with fresh_graph(model.config):
        layers = [layer for (layer,) in Runner(model, Mode.TRAIN).program.layers]
        model.plan = Plan(((first,), tuple(layers[1:])), (0, 1), PipelineSchedule.Grouped, (True, False))
        runner = Runner(model, Mode.TRAIN)
    assert (runner.program.layers, runner.options["recompute"]) == (model.plan.stages, [True, False])
    assert ("device_mapping has no effect" in caplog.text) == (name == "bert-tiny")
