from types import SimpleNamespace

import pytest

from estimators import IPUPipelineEstimator, IPUPipelineEstimatorSpec, IPURunConfig, ModeKeys, RunConfig, make_model_fn
from pipestages.tfcompat import tf
from tests.estimators.helpers import X, data, make, model_fn


def ipu_config(**settings):
    return SimpleNamespace(**{"auto_select_ipus": [], "select_ipus": [], "configure_ipu_system": dict, **settings})


def spec(mode=ModeKeys.PREDICT, count=2, **keywords):
    return IPUPipelineEstimatorSpec(mode, [abs, abs], count, **keywords)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: IPURunConfig(ipu_options={}), TypeError, "must be an IPUConfig"),
        (lambda: IPURunConfig(0), ValueError, "iterations_per_loop"),
        (lambda: IPURunConfig(1, ipu_config(), 2), ValueError, "configuration requires more than one device"),
        (lambda: IPURunConfig(1, ipu_config(auto_select_ipus=2), 2, 2), ValueError, "4 devices.*configured with 2"),
        (lambda: IPURunConfig(1, ipu_config(auto_select_ipus=[1, 1]), ordinal=2), ValueError, "ordinal is 2"),
        (lambda: RunConfig(train_distribute=object()), NotImplementedError, "train_distribute"),
        (lambda: RunConfig(save_checkpoints_steps=1, save_checkpoints_secs=1), ValueError, "both"),
        (lambda: spec(ModeKeys.TRAIN), ValueError, "must contain `optimizer_function` when training"),
        (lambda: spec(ModeKeys.EVAL), ValueError, "must contain `eval_metrics_fn`"),
        (lambda: spec(count=None), ValueError, "must contain `gradient_accumulation_count`"),
        (lambda: spec(count=0), ValueError, "gradient_accumulation_count"),
        (lambda: spec(accumulate_outfeed=True), ValueError, "accumulate_outfeed"),
        (lambda: spec(backend="engine"), ValueError, "the estimator's attribute"),
        (lambda: make_model_fn([abs], min, abs, 0.1, 2, inputs=[1]), ValueError, "makes `inputs` itself"),
        (lambda: make_model_fn([abs], min, abs, "fast", 2), ValueError, "learning_rate must be"),
        (lambda: make_model_fn([abs], min, abs, 0.1, 0), ValueError, "gradient_accumulation_count must be"),
        (lambda: spec(training_hooks=[abs]), TypeError, "SessionRunHook"),
        (lambda: IPUPipelineEstimator(model_fn), ValueError, "`config` must be provided"),
        (lambda: IPUPipelineEstimator(model_fn, None, RunConfig(), {"input_fn": 1}), ValueError, "input_fn"),
        (lambda: IPUPipelineEstimator(lambda labels: 0, None, RunConfig()), ValueError, "must not have `features`"),
    ],
)
def test_in_the_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def evaluate(folder, metrics):
    make(folder, eval_metrics_fn=lambda loss, y: metrics(loss)).evaluate(data(), steps=4)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda d: make(d).train(data()), ValueError, "`steps` or `max_steps`"),
        (lambda d: make(d).evaluate(data()), ValueError, "There is no checkpoint in .* Train first"),
        (lambda d: next(make(d).predict(data())), ValueError, "There is no checkpoint in .* Train first"),
        (lambda d: make("nosuch://run"), ValueError, "no file system for nosuch://"),
        (lambda d: RunConfig(model_dir="nosuch://run"), ValueError, "no file system for nosuch://"),
        (lambda d: make(d).export_saved_model("nosuch://out", list), ValueError, "no file system for nosuch://"),
        (lambda d: make(d, scaffold=1).train(data(), steps=4), TypeError, "must be a tf.train.Scaffold"),
        (lambda d: make(d).train(data(), steps=6), ValueError, "must be a multiple of iterations_per_loop"),
        (lambda d: make(d).train(lambda: X, steps=4), ValueError, "must return Dataset"),
        (lambda d: make(d).train(lambda: tf.data.Dataset.from_tensors((1, 2, 3)), steps=4), ValueError, "not 3 long"),
        (
            lambda d: make(d, model=lambda: 0).train(data(), steps=4),
            TypeError,
            "must return `IPUPipelineEstimatorSpec`",
        ),
        (lambda d: make(d, loop=1, shards=1).train(data(), steps=4), ValueError, "requires 2 devices, but .* set to 1"),
        (lambda d: make(d, device_mapping=[0, 0]).train(data(), steps=4), ValueError, "requires 1 devices"),
        (lambda d: make(d, loop=1).train(data(), steps=4), ValueError, r"\(got 1\) cannot be less than .*\(got 2\)"),
        (lambda d: make(d, loop=3).train(data(), steps=3), ValueError, r"\(got 3\) must be divisible by"),
        (lambda d: evaluate(d, lambda loss: loss), TypeError, "must return a dict"),
        (lambda d: evaluate(d, lambda loss: {}), KeyError, "must contain 'loss'"),
        (lambda d: evaluate(d, lambda loss: {"loss": loss, "m": loss}), TypeError, "'m' must be a .* pair"),
        (lambda d: next(make(d).predict(data(), num_predictions=-1)), ValueError, "num_predictions must be"),
        (lambda d: next(make(d).predict(data(), ["q"])), ValueError, "predict_keys"),
        (
            lambda d: next(make(d, computational_stages=[lambda x, y: x, lambda x: (x, x)]).predict(data())),
            ValueError,
            "must return exactly one prediction tensor",
        ),
        (lambda d: make(d).export_saved_model(d, list), ValueError, "no trained model"),
    ],
)
def test_in_a_call(tmp_path, call, error, message):
    with pytest.raises(error, match=message):
        call(tmp_path)


def test_the_spec_keeps_other_keywords_for_the_pipeline_and_knows_the_counts_old_name():
    made = spec(count=None, pipeline_depth=4, inputs=[1])
    assert (made.gradient_accumulation_count, made.pipeline_op_kwargs) == (4, {"inputs": [1]})


def test_a_replaced_config_keeps_the_rest():
    config = RunConfig(IPURunConfig(8), "target", keep_checkpoint_max=1).replace(save_checkpoints_steps=3)
    assert (config.ipu_run_config.iterations_per_loop, config.master, config.keep_checkpoint_max) == (8, "target", 1)
    assert (config.save_checkpoints_steps, config.save_checkpoints_secs) == (3, None)


def test_the_ipu_config_is_applied(tmp_path):
    applied = []
    options = ipu_config(auto_select_ipus=2, configure_ipu_system=lambda: applied.append(True))
    IPUPipelineEstimator(model_fn, tmp_path, RunConfig(IPURunConfig(2, options, num_shards=2))).train(data(), steps=2)
    assert applied == [True]
