import numpy as np
import pytest
from pytest import approx

import pipestages as ps
from estimators import stock
from pipestages.tfcompat import tf
from tests.estimators.helpers import StepRecorder, X, Y, data, make, model_fn, plain_training, summaries, weights


def test_training_equals_a_plain_loop_and_resumes(tmp_path):
    given, own, other = StepRecorder(), StepRecorder(), StepRecorder()
    config = {"save_summary_steps": 4, "save_checkpoints_steps": 4, "keep_checkpoint_max": 2}
    estimator = make(tmp_path, config=config, training_hooks=[own], evaluation_hooks=[other])
    assert estimator.train(data(), steps=8, hooks=[given]) is estimator
    expected, losses = plain_training(4)
    assert weights(estimator) == approx(expected)
    assert (given.steps, own.steps, other.steps) == ([0, 4], [0, 4], [])
    assert summaries(tmp_path, "loss") == approx({4: np.mean(losses[:2]), 8: np.mean(losses[2:])}, rel=1e-5)

    estimator.train(data(), max_steps=9).train(data(), max_steps=12)  # the first overshoots; the second is reached
    assert weights(estimator) == approx(plain_training(6)[0])
    assert sorted(estimator.get_variable_names()) == ["a", "b", "global_step"]
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == ["model.ckpt-12", "model.ckpt-8"]


def test_steps_may_count_updates_as_in_older_releases(tmp_path):
    estimator = make(tmp_path, loop=3, count_gradient_accumulation_as_iterations=False).train(data(), steps=3)
    assert weights(estimator) == approx(plain_training(3)[0])
    assert estimator.get_variable_value("global_step") == 3


def test_replicas_average_and_a_step_is_per_replica(tmp_path):
    estimator = make(tmp_path, replicas=2).train(data(), steps=4)
    expected, losses = plain_training(2, replicas=2)
    assert weights(estimator) == approx(expected)
    assert summaries(tmp_path, "loss") == approx({4: np.mean(losses)}, rel=1e-5)


def test_when_the_data_ends_the_whole_updates_are_counted_and_saved(tmp_path, caplog):
    estimator = make(tmp_path).train(data(7), steps=12)
    assert weights(estimator) == approx(plain_training(3)[0])
    assert estimator.get_variable_value("global_step") == 6
    assert "stopped early, at step 6" in caplog.text


def test_inputs_may_depend_on_the_global_step(tmp_path):
    def model(mode):
        stages = [lambda step, x, y: step + 0 * tf.get_variable("a", initializer=1.0), tf.identity]
        inputs = [tf.cast(tf.train.get_global_step(), tf.float32)]
        return model_fn(mode, {"computational_stages": stages, "inputs": inputs, "pipeline_schedule": "interleaved"})

    make(tmp_path, model=model, config={"save_summary_steps": 1}).train(data(), steps=8)
    assert summaries(tmp_path, "loss") == {4: 0, 8: 4}


def test_a_resumed_run_draws_what_an_unbroken_one_would(tmp_path):
    stages = [lambda x, y: tf.random.uniform([]) * tf.get_variable("a", initializer=1.0), tf.identity]
    whole, parts = (make(tmp_path / name, config={"tf_random_seed": 1}, computational_stages=stages) for name in "wp")
    whole.train(data(), steps=8)
    parts.train(data(), steps=4).train(data(), steps=4)
    assert parts.get_variable_value("a") == whole.get_variable_value("a")


def test_warm_start_takes_the_chosen_weights_and_not_the_step(tmp_path):
    a, _ = weights(make(tmp_path / "old").train(data(), steps=4))
    chosen = {"ckpt_to_initialize_from": str(tmp_path / "old"), "vars_to_warm_start": "a"}
    estimator = make(tmp_path / "new", warm_start_from=chosen).train(data(), steps=4)
    assert weights(estimator) == approx(plain_training(2, (a, 2.0))[0])
    assert estimator.get_variable_value("global_step") == 4


@pytest.mark.parametrize(
    "spec, error",
    [
        ({}, tf.train.NanLossDuringTrainingError),
        ({"computational_stages": [lambda x, y: tf.get_variable("a", initializer=0.0), tf.sqrt]}, FloatingPointError),
    ],
    ids=["loss", "gradient"],
)
def test_what_is_not_finite_never_reaches_a_checkpoint(tmp_path, spec, error):
    estimator = make(tmp_path, loop=2, **spec)
    with pytest.raises(error):
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices((X, Y * np.nan)), steps=2)
    assert estimator.latest_checkpoint().endswith("model.ckpt-0")


def test_the_model_may_not_move_the_global_step(tmp_path):
    def optimizer_function(loss):
        return ps.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(0.1), loss, apply_gradients_kwargs=kwargs)

    def model(mode):
        kwargs["global_step"] = tf.train.get_global_step()
        return model_fn(mode, {"optimizer_function": optimizer_function})

    kwargs = {}
    with pytest.raises(ValueError, match="Illegal increment of the `global_step`"):
        make(tmp_path, model=model).train(data(), steps=4)


@pytest.mark.skipif(stock.BaseEstimator is stock._Estimator, reason="this TensorFlow has no tf.estimator")
def test_it_is_an_estimator_that_train_and_evaluate_accepts(tmp_path):
    estimator = make(tmp_path, config={"save_checkpoints_steps": 4})
    assert isinstance(estimator, tf.estimator.Estimator)

    def receiver():
        x = tf.placeholder(tf.float32, [None])
        return tf.estimator.export.ServingInputReceiver({"x": x, "y": x}, x)

    evaluation = tf.estimator.EvalSpec(data(), 4, exporters=tf.estimator.FinalExporter("f", receiver), throttle_secs=0)
    metrics, (exported,) = tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(data(), 8), evaluation)
    assert metrics["global_step"] == 8 and set(summaries(tmp_path / "eval", "loss")) == {4, 8}
    assert tf.saved_model.contains_saved_model(exported.decode())
    assert weights(estimator) == approx(plain_training(4)[0])
