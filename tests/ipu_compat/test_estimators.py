"""Both estimators under the vendor's names. tests/estimators has the rest of the pipeline estimator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pipestages.tfcompat import tf
from tests.estimators.helpers import StepRecorder, weights
from tests.ipu_compat.programs import RATE, X, Y, descent, execute, first, last, pairs, plain_training, started


@pytest.fixture
def make(ipu, tmp_path):
    def make(model_fn, loop=2, replicas=1, shards=1, **keywords):
        options = ipu.config.IPUConfig()
        options.auto_select_ipus = replicas * shards
        settings = ipu.ipu_run_config.IPURunConfig(loop, options, replicas, shards)
        config = ipu.ipu_run_config.RunConfig(settings, model_dir=str(tmp_path), save_summary_steps=0)
        kind = ipu.ipu_estimator.IPUEstimator if shards == 1 else ipu.ipu_pipeline_estimator.IPUPipelineEstimator
        return kind(model_fn, config=config, **keywords)

    return make


def model(ipu, **changes):
    """A `model_fn` whose spec has `changes`, which are functions of the loss."""

    def model_fn(features, labels, mode):
        loss = last(*first(features, labels))
        optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(RATE))
        fields = {"loss": loss, "train_op": optimizer.minimize(loss), "predictions": {"x": features}}
        fields.update((name, change(loss)) for name, change in changes.items())
        return ipu.ipu_estimator.IPUEstimatorSpec(mode, **fields)

    return model_fn


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_estimator_trains_evaluates_and_predicts(ipu, make, replicas):
    hook = StepRecorder()
    metrics = {"eval_metric_ops": lambda loss: {"mean": tf.metrics.mean(loss)}, "training_hooks": lambda _: [hook]}
    estimator = make(model(ipu, **metrics), replicas=replicas).train(pairs, steps=4)
    trained = plain_training(4, 1, replicas)[0]
    assert_allclose(weights(estimator), trained, rtol=1e-5)
    loss = pytest.approx(np.mean((X[: 4 * replicas] * (trained.prod() - 3)) ** 2), rel=1e-4)
    assert estimator.evaluate(pairs, steps=4) == {"loss": loss, "mean": loss, "global_step": 4}
    predicted = [row["x"] for row in estimator.predict(pairs, num_predictions=3)]
    assert_allclose(predicted, X.ravel()[:3] if replicas == 1 else X[:3])
    assert hook.steps == [0, 2]


def test_the_host_gets_the_tensors_of_its_call_and_of_its_metrics_and_no_summary(ipu, make, caplog):
    seen = []
    changes = {
        "predictions": lambda loss: tf.summary.scalar("inside", loss),
        "host_call": lambda loss: (lambda value: tf.py_func(seen.append, [value], []), [loss]),
        "eval_metrics": lambda loss: (lambda twice: {"twice": tf.metrics.mean(twice)}, {"twice": 2 * loss}),
    }
    estimator = make(model(ipu, **changes), loop=1).train(pairs, steps=2)
    assert_allclose(seen, plain_training(2, 1)[1], rtol=1e-5)
    metrics = estimator.evaluate(pairs, steps=2)
    assert metrics["twice"] == pytest.approx(2 * metrics["loss"]) and "are not written" in caplog.text


def test_a_stock_spec_a_dict_of_features_and_a_global_batch_size(make):
    spec = execute("import tensorflow as tf")["tf"].estimator.EstimatorSpec

    def input_fn(params):
        return tf.data.Dataset.from_tensors({"x": tf.ones([params["batch_size"]])}).repeat()

    estimator = make(lambda features, mode: spec(mode, features["x"]), replicas=2, predict_batch_size=6)
    assert next(estimator.predict(input_fn, yield_single_examples=False)).shape == (2, 3)


def counting_steps(loss):
    return tf.assign_add(tf.train.get_global_step(), 1)


def unjoined(loss):
    return tf.train.GradientDescentOptimizer(RATE).minimize(loss)


def metric(loss):
    return {"mean": tf.metrics.mean(loss)}


@pytest.mark.parametrize(
    "changes, keywords, method, kind, phrase",
    [
        ({"train_op": counting_steps}, {}, "train", ValueError, "Illegal increment of the `global_step` variable in"),
        ({"train_op": unjoined}, {"replicas": 2}, "train", ValueError, "This is not a valid replicated training graph"),
        ({"host_call": lambda x: (abs, [x])}, {}, "train", ValueError, "not allowed for iterations_per_loop > 1"),
        ({"host_call": lambda x: (str, [x])}, {"loop": 1}, "train", TypeError, "must be Operation or Tensor"),
        ({}, {}, "evaluate", ValueError, "must contain either eval_metric_ops or eval_metrics"),
        (
            {"eval_metric_ops": metric, "eval_metrics": lambda loss: (metric, [loss])},
            {},
            "evaluate",
            ValueError,
            "cannot contain both eval_metric_ops and eval_metrics",
        ),
        ({}, {"train_batch_size": 0}, "train", ValueError, "must be positive"),
        ({}, {"train_batch_size": 3, "replicas": 2}, "train", ValueError, "must be divisible by"),
        ({}, {"train_batch_size": 2, "params": {"batch_size": 2}}, "train", ValueError, "cannot have the key"),
        ({}, {"eval_batch_size": 2}, "evaluate", ValueError, "must have a `params` argument"),
    ],
)
def test_mistakes(ipu, make, changes, keywords, method, kind, phrase):
    with pytest.raises(kind, match=phrase):
        getattr(make(model(ipu, **changes), **keywords), method)(pairs, steps=2)


def test_labels_need_a_parameter_and_shapes_must_be_static(ipu, make):
    with pytest.raises(ValueError, match="model_fn does not take labels"):
        make(lambda features: None).train(pairs, steps=2)
    with pytest.raises(ValueError, match="is not fully defined"):
        make(model(ipu)).train(lambda: pairs().batch(3), steps=2)


def test_the_run_config_needs_options_for_several_ipus(ipu):
    with pytest.raises(ValueError, match="configuration requires more than one device"):
        ipu.ipu_run_config.IPURunConfig(num_shards=2)
    with pytest.raises(TypeError, match="must be an IPUConfig"):
        ipu.ipu_run_config.IPURunConfig(ipu_options={})


def pipelined(ipu, **keywords):
    function = descent(ipu, wrap=ipu.optimizers.CrossReplicaOptimizer)
    spec = ipu.ipu_pipeline_estimator.IPUPipelineEstimatorSpec
    return lambda mode: spec(mode, [first, last], optimizer_function=function, **keywords)


@pytest.mark.parametrize("name, steps, replicas", [("gradient_accumulation_count", 8, 2), ("pipeline_depth", 2, 1)])
def test_the_pipeline_estimator_counts_steps_as_the_scripts_release_did(ipu, make, name, steps, replicas):
    estimator = make(pipelined(ipu, **{name: 4}), steps, replicas, shards=2).train(pairs, steps=steps)
    assert_allclose(weights(estimator), plain_training(2, 4, replicas)[0], rtol=1e-5)
    assert estimator.get_variable_value("global_step") == steps


def test_the_pipeline_estimator_keeps_the_limits_of_the_hardware(ipu, make):
    with pytest.raises(tf.errors.FailedPreconditionError, match="must be a multiple of 4"):
        make(pipelined(ipu, gradient_accumulation_count=2), shards=2).train(pairs, steps=2)


def stock_model(ipu, scaffold):
    def model_fn(features, labels, mode):
        loss, spec = last(*first(features, labels)), execute("import tensorflow as tf")["tf"].estimator.EstimatorSpec
        optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(0.0))
        return spec(mode, loss=loss, train_op=optimizer.minimize(loss), scaffold=scaffold(*tf.trainable_variables()))

    return model_fn


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_scaffold_that_model_fn_makes_in_its_loop_sets_the_first_weights(ipu, make, tmp_path_factory, replicas):
    with tf.Graph().as_default():
        saver = tf.train.Saver([tf.get_variable("b", initializer=7.0)])
        earlier = saver.save(started(), str(tmp_path_factory.mktemp("earlier") / "model"))

    def scaffold(a, b):
        given, restorer = tf.placeholder(tf.float32, []), tf.train.Saver([b])
        return tf.train.Scaffold(
            init_op=a.assign(given + 1),
            init_feed_dict={given: 4.0},
            init_fn=lambda _, session: restorer.restore(session, earlier),
            local_init_op=tf.group(tf.local_variables_initializer(), tf.tables_initializer()),
            saver=tf.train.Saver(max_to_keep=1),
        )

    estimator = make(stock_model(ipu, scaffold), replicas=replicas).train(pairs, steps=2)
    assert_allclose(weights(estimator), [5, 7])
    assert len(tf.train.get_checkpoint_state(estimator.model_dir).all_model_checkpoint_paths) == 1


def batches():
    """Four of three examples, and one of one."""
    return tf.data.Dataset.from_tensor_slices((X[:13, 0], Y[:13, 0])).batch(3)


@pytest.mark.parametrize("kind, replicas", [("eval_metric_ops", 1), ("eval_metric_ops", 2), ("eval_metrics", 2)])
def test_the_estimator_counts_a_short_last_batch_once(ipu, make, kind, replicas):
    def on_host(x):
        assert x.shape.rank == 3
        return {"x": tf.metrics.mean(x)}

    def model_fn(features, labels, mode):
        metrics = {"x": tf.metrics.mean(features)} if kind == "eval_metric_ops" else (on_host, [features])
        return ipu.ipu_estimator.IPUEstimatorSpec(mode, loss=last(*first(features, labels)), **{kind: metrics})

    found = make(model_fn, loop=3, replicas=replicas).evaluate(batches)
    assert_allclose([found["x"], found["loss"]], [X[:13, 0].mean(), np.mean(X[:13, 0] ** 2)], rtol=1e-5)


def test_the_pipeline_estimator_takes_a_scaffold_and_evaluates_to_the_end(ipu, make):
    def scaffold():
        return tf.train.Scaffold(init_op=tf.trainable_variables()[0].assign(2.5))

    model_fn = pipelined(ipu, gradient_accumulation_count=2, scaffold=scaffold, eval_metrics_fn=lambda x: {"loss": x})
    found = make(model_fn, replicas=2, shards=2).evaluate(batches)
    assert found["loss"] == pytest.approx(np.mean((2 * X[:13, 0]) ** 2))


def test_the_run_config_takes_the_vendors_strategies_only(ipu):
    assert ipu.ipu_run_config.RunConfig(train_distribute=ipu.distributed.PopDistStrategy()).ipu_run_config
    with pytest.raises(NotImplementedError, match="train_distribute"):
        ipu.ipu_run_config.RunConfig(train_distribute=object())
