"""Real pipelines."""

import itertools
import json
import types

import pytest

from pipestages.cli.bench import measure, worker
from pipestages.cli.main import main

TOY = {"model": "tests.run.toy:Toy", "optimizer": "sgd"}


@pytest.fixture
def clock(monkeypatch):
    """Call number n, from 1, takes n seconds."""
    readings = itertools.chain.from_iterable((0, n) for n in itertools.count(1))
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: next(readings)))


@pytest.mark.thorough
def test_a_real_process_reaches_the_loss_of_train(desk, no_loss_curve):
    (desk.folder / "toy.json").write_text(json.dumps(TOY))
    assert desk.write("a: {config: toy.json, warmup_steps: 1, steps: 3, repeats: 1}", head="").bench() == 0
    assert sorted(path.name for path in desk.folder.iterdir()) == ["b.yml", "out", "toy.json"]
    assert main(["train", "toy.json", "--stop-after", "5", "--output", "trained"]) == 0
    record = desk.records()["a"]
    assert record["metrics"]["loss"] == pytest.approx(desk.results("trained")["metrics"]["loss"], rel=1e-5)
    assert (record["steps"], record["global_batch_size"]) == (3, 6) and record["peak_memory_bytes"] > 2**25


def test_compilation_and_warm_up_are_kept_out_of_the_rate(clock):
    result = measure.measure([TOY, {"device_iterations": 2, "replicas": 2}], "train", steps=3, warmup_steps=4)
    assert (result["compile_seconds"], result["warmup_seconds"], result["call_seconds"]) == (1, 2 + 3, [4, 5])
    assert (result["steps"], result["global_batch_size"], result["samples_per_second"]) == (4, 12, 4 * 12 / 9)


def test_inference_goes_round_its_examples(clock):
    result = measure.measure([TOY], "eval", steps=8, warmup_steps=0)  # 54 examples, of the 23 that there are
    assert result["samples_per_second"] == 8 * 6 / sum(range(2, 10)) and list(result["metrics"]) == ["loss"]


def test_a_nan_is_a_failure(tmp_path):
    request = {"layers": [TOY, {"nan_at": 2}], "mode": "train", "steps": 2, "warmup_steps": 0, "verbose": False}
    (tmp_path / "request").write_text(json.dumps(request))
    worker.main(str(tmp_path / "request"), str(tmp_path / "answer"))
    answer = json.loads((tmp_path / "answer").read_text())
    assert "diverged by step 2" in answer["error"] and "measurement" not in answer
