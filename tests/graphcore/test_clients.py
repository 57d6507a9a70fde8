"""The command line and the estimator, on the Graphcore back end."""

import json

import numpy as np
import pytest

from estimators import IPUPipelineEstimator, IPURunConfig, RunConfig
from pipestages import graphcore
from pipestages.cli.main import main
from pipestages.run import Mode
from pipestages.run.data import padded_micro_batches
from pipestages.run.inference import infer
from pipestages.run.job import load_job
from pipestages.run.runner import Runner, fresh_graph
from pipestages.tfcompat import tf
from tests.bert.helpers import tiny
from tests.estimators import helpers
from tests.graphcore.test_configuration import last_options, own_options

TINY_RESNET = """
model: resnet
model_size: 8
dataset: digits
precision: "32.32"
pipeline_splits: [stage2/unit1]
micro_batch_size: 32
gradient_accumulation_count: 2
replicas: 2
num_train_steps: 3
abs_learning_rate: 0.05
available_memory_proportion: [0.3]
progress_bar: no
"""


@pytest.fixture
def resnet(tmp_path):
    path = tmp_path / "tiny.yml"
    path.write_text(TINY_RESNET)
    return [str(path), "--output", str(tmp_path / "out")]


def test_the_command_line_trains_and_evaluates_a_resnet(install, resnet, tmp_path):
    sdk = install("3.4")
    assert main(["train", *resnet, "--set", "enable_conv_dithering=yes", "--set", "prefetch_depth=7"]) == 0
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["steps"] == 3 and results["evaluated"] and np.isfinite(results["metrics"]["loss"])
    training, evaluation = sdk.calls["pipeline"]
    assert training["optimizer_function"] and not evaluation["optimizer_function"]
    assert training["forward_propagation_stages_poplar_options"][0].matmul_options["availableMemoryProportion"] == "0.3"
    assert sdk.calls["IPUInfeedQueue"][0]["prefetch_depth"] == 7
    assert last_options(sdk).convolutions.poplar_options == {"enableConvDithering": "true"}
    assert last_options(sdk).auto_select_ipus == 4


@pytest.mark.parametrize("release", ["1.2", "3.4"])
def test_the_default_resnet_builds_with_half_precision_activations(install, release):
    install(release)
    build_training(load_job().model)


def build_training(model):
    with fresh_graph(model.config):
        Runner(model, Mode.TRAIN).build(model.train_data(0))


@pytest.mark.parametrize(
    "name, settings",
    [
        ("resnet8_test", {}),
        pytest.param("resnet50_base", {"image_size": 32}, marks=pytest.mark.thorough),
        pytest.param("resnet50_gn_16ipus", {"image_size": 32}, marks=pytest.mark.thorough),
    ],
)
def test_graphcores_resnets_without_cuts_build(install, shared_data, name, settings):
    sdk, path = install(), shared_data / "graphcore-configs" / "cnns" / "configs.yml"
    model = load_job(str(path), name, [{"generated_data": True, **settings}]).model
    build_training(model)
    assert last_options(sdk).auto_select_ipus == model.config["replicas"]


@pytest.mark.thorough
def test_a_resnet_without_cuts_equals_its_plain_loop(install, resnet):
    install()
    settings = ["pipeline_splits=null", "gradient_accumulation_count=3", "enable_recomputation=yes"]
    assert main(["verify", *resnet, "--steps", "2", *(f"--set={setting}" for setting in settings)]) == 0


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([["emb", "pos", "hid", "hid", "loc"]], marks=pytest.mark.thorough),
        [["emb", "pos"], ["hid", "hid"], ["loc"]],
    ],
)
def test_bert_predicts_on_one_ipu_as_on_the_engine(install, stages):
    layout = {"pipeline_stages": stages, "device_mapping": [0] * len(stages), "pipeline_schedule": "Grouped"}
    model = tiny(
        **layout, generated_data=True, gradient_accumulation_count=2, micro_batch_size=64, partials_type="half"
    )
    expected = infer(model, Mode.PREDICT, None).outputs
    sdk = install()
    found = infer(model, Mode.PREDICT, None).outputs
    tf.nest.map_structure(lambda one, other: np.testing.assert_allclose(one, other, atol=1e-6), found, expected)
    assert last_options(sdk).auto_select_ipus == 1


def test_a_resnet_on_the_oldest_release_equals_its_plain_loop(install, resnet):
    sdk = install("1.2")
    assert main(["verify", *resnet, "--steps", "2"]) == 0
    assert len(sdk.calls["pipeline"]) == 1


@pytest.mark.parametrize("release, has_options", [("1.2", True), ("2.1", False), ("3.4", True)])
def test_the_estimator_trains_evaluates_and_predicts(install, tmp_path, release, has_options):
    sdk = install(release)
    settings = IPURunConfig(4, own_options(sdk, 4) if has_options else None, num_replicas=2, num_shards=2)
    estimator = IPUPipelineEstimator(
        helpers.model_fn, tmp_path, RunConfig(settings), {"pipeline_schedule": "Interleaved"}
    )
    estimator.train(helpers.data(), steps=4)
    (a, b), _ = helpers.plain_training(2, replicas=2)
    np.testing.assert_allclose(helpers.weights(estimator), [a, b], rtol=1e-5)
    loss = np.mean((helpers.X[:8] * a * b - helpers.Y[:8]) ** 2)
    assert estimator.evaluate(helpers.data(), steps=4)["loss"] == pytest.approx(loss, rel=1e-4)
    predicted = [row["p"] for row in estimator.predict(helpers.data(), num_predictions=5)]
    np.testing.assert_allclose(predicted, helpers.X[:5] * a * b, rtol=1e-5)
    assert len(sdk.calls["pipeline"]) == 3


def sequential_estimator(folder):
    config = RunConfig(IPURunConfig(4, num_shards=2))
    spec = {"pipeline_schedule": "Sequential", "scaffold": lambda: tf.train.Scaffold(init_op=tf.no_op())}
    return IPUPipelineEstimator(helpers.model_fn, folder, config, spec)


@pytest.mark.parametrize("count", [0, 5, 8])
def test_prediction_never_reads_past_the_end_of_the_data(install, tmp_path, count):
    install()
    hook = helpers.StepRecorder()
    predicted = [row["p"] for row in sequential_estimator(tmp_path).predict(helpers.data(count), hooks=[hook])]
    np.testing.assert_allclose(predicted, 2 * helpers.X[:count].ravel())
    assert len(hook.steps) == {0: 1, 5: 2, 8: 2}[count]


@pytest.mark.thorough
def test_an_estimator_carries_on_in_its_data_and_evaluates_to_the_end(install, tmp_path):
    install()
    estimator = sequential_estimator(tmp_path).train(helpers.data(), steps=4).train(helpers.data(), steps=4)
    np.testing.assert_allclose(helpers.weights(estimator), helpers.plain_training(4)[0], rtol=1e-5)
    assert estimator.evaluate(helpers.data(5))["y"] == pytest.approx(helpers.Y[:5].mean())


def test_an_estimator_without_options_keeps_the_programs_configuration(install, tmp_path):
    sdk = install()
    options = own_options(sdk, 2)
    graphcore.configure(options)
    sequential_estimator(tmp_path).train(helpers.data(), steps=4)
    assert last_options(sdk) is options


@pytest.mark.thorough
@pytest.mark.parametrize("blocks", [3, 6])
def test_graphcores_bert_for_inference_on_one_ipu_builds(install, shared_data, blocks):
    """Its count of 10 suits the five stages of the base model, but not the eight of a large one."""
    sdk, path = install(), shared_data / "graphcore-configs" / "bert" / "configs" / "squad_base_inference_1ipu.json"
    stages = [["emb", "pos"], *[["hid"]] * blocks, ["loc"]]
    layout = {"pipeline_stages": stages, "device_mapping": [0] * len(stages), "num_hidden_layers": blocks}
    model = load_job(str(path), None, [{"generated_data": True, **layout}]).model
    with fresh_graph(model.config):
        Runner(model, Mode.PREDICT).build(padded_micro_batches(model.examples(Mode.PREDICT), 1))
    assert last_options(sdk).auto_select_ipus == 1
    assert sdk.calls["pipeline"][0]["pipeline_schedule"].name == {3: "Grouped", 6: "Sequential"}[blocks]
