import json

import numpy as np
import pytest

import pipestages as ps
from pipestages.cli import verify
from pipestages.run import runner
from pipestages.tfcompat import IS_TF1, tf


def report(workspace):
    return json.loads((workspace.folder / "out" / "verify.json").read_text())


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "sgd", "replicas": 3}, {"optimizer": "adam", "dynamic_scale": True, "nan_at": 2}],
)
def test_a_right_pipeline_agrees_in_every_variable(workspace, settings):
    assert workspace.run("verify", **settings) == 0
    moved = {row["variable"] for row in report(workspace)["comparisons"] if row["update"] > 0}
    assert moved >= {"hidden", "head", "average"}


def test_a_dropped_micro_batch_is_found(workspace, monkeypatch, capsys):
    build = runner.Runner.build
    monkeypatch.setattr(runner.Runner, "build", lambda self, data: build(self, data.skip(1)))
    assert workspace.run("verify", "--steps", "1", optimizer="sgd") == 1
    assert "3 of 3 variables differ" in capsys.readouterr().err


def test_a_gradient_that_is_off_by_a_thousandth_is_found_and_named(workspace, monkeypatch):
    pipeline = ps.pipeline

    def faulty_pipeline(stages, **keywords):
        def head(x, *rest):
            return stages[1](tf.stop_gradient(x) + 1.001 * (x - tf.stop_gradient(x)), *rest)

        return pipeline([stages[0], head], **keywords)

    monkeypatch.setattr(ps, "pipeline", faulty_pipeline)
    assert workspace.run("verify", optimizer="sgd") == 1
    assert report(workspace)["differing"] == ["hidden"]


def test_a_difference_is_let_by_only_where_the_plain_loop_magnifies_rounding_as_much():
    before = {"steady": np.ones(4, np.float32), "touchy": np.ones(4, np.float32)}

    def take_step(values):
        return {"steady": values["steady"] + 1, "touchy": 2 + 1e4 * (values["touchy"] - 1)}

    pipelined = {name: value + 1.001 for name, value in before.items()}
    comparisons = verify._compare_step(1, before, pipelined, take_step, dict.fromkeys(before, 5e-7), tolerance=1e-4)
    assert {c.variable: c.agrees for c in comparisons} == {"steady": False, "touchy": True}


def test_a_run_that_changes_nothing_proves_nothing(workspace, capsys):
    assert workspace.run("verify", rate=0) == 2
    assert "nothing to compare" in capsys.readouterr().err


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1.15 lacks bfloat16 kernels")
def test_a_precision_policy_reaches_both_the_pipeline_and_the_plain_loop(workspace):
    updates = []
    for policy in ("float32", "bfloat16"):
        assert workspace.run("verify", "--steps", "1", optimizer="sgd", precision_policy=policy) == 0
        updates.append({row["variable"]: row["update"] for row in report(workspace)["comparisons"]})
    assert updates[0] != updates[1]
    assert updates[0] == pytest.approx(updates[1], rel=0.05)
