"""Our Graphcore back end on this namespace: each side was written for the vendor's, so each checks the other."""

import json

import pytest
from numpy.testing import assert_allclose

from estimators import IPUPipelineEstimator, IPURunConfig, RunConfig
from pipestages.cli.main import main
from pipestages.core import backends
from tests.bert.helpers import TINY
from tests.estimators import helpers

BERT = {
    **TINY,
    "num_hidden_layers": 1,
    "generated_data": True,
    "pipeline_stages": [["emb", "pos"], ["hid"], ["mlm", "nsp"]],
    "device_mapping": [0, 1, 0],
    "pipeline_schedule": "Grouped",
    "gradient_accumulation_count": 6,
    "optimizer": "sgd",
    "base_learning_rate": 0.1,
}
RESNET = {
    "model": "resnet",
    "model_size": 8,
    "dataset": "digits",
    "precision": "32.32",
    "pipeline_splits": ["stage2/unit1"],
    "gradient_accumulation_count": 4,
    "replicas": 2,
    "abs_learning_rate": 0.05,
    "available_memory_proportion": [0.3],
}


@pytest.fixture
def calls(ipu, monkeypatch):
    """The configured IPUs at each call of the vendor's compiler."""
    monkeypatch.setenv(backends.VARIABLE, backends.GRAPHCORE)
    compile, calls = ipu.ipu_compiler.compile, []

    def noting(computation, inputs=None):
        calls.append(ipu.utils.get_num_of_ipus_in_device("/device:IPU:0"))
        return compile(computation, inputs)

    monkeypatch.setattr(ipu.ipu_compiler, "compile", noting)
    return calls


@pytest.mark.parametrize("settings, ipus", [(BERT, 2), (RESNET, 4)], ids=["bert", "resnet"])
def test_every_variable_equals_the_plain_loops(calls, tmp_path, settings, ipus):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**settings, "micro_batch_size": 2, "num_train_steps": 2}))
    assert main(["verify", str(config), "--steps", "2", "--output", str(tmp_path / "out")]) == 0
    assert calls == [ipus]


def test_the_estimator_trains_evaluates_and_predicts(calls, tmp_path):
    config = RunConfig(IPURunConfig(4, num_replicas=2, num_shards=2), save_summary_steps=0)
    estimator = IPUPipelineEstimator(helpers.model_fn, tmp_path, config, {"pipeline_schedule": "Interleaved"})
    estimator.train(helpers.data(), steps=4)
    (a, b), _ = helpers.plain_training(2, replicas=2)
    assert_allclose(helpers.weights(estimator), [a, b], rtol=1e-5)
    loss = ((helpers.X[:8] * (a * b - 3)) ** 2).mean()
    assert estimator.evaluate(helpers.data(), steps=4)["loss"] == pytest.approx(loss, rel=1e-4)
    assert_allclose([row["p"] for row in estimator.predict(helpers.data(5))], helpers.X[:5] * a * b, rtol=1e-5)
    assert calls == [4] * 3
