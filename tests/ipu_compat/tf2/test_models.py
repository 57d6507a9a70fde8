"""Keras models in an `IPUStrategy`'s scope, against a plain loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ipu_compat
from ipu_compat.symbols import NotSupported
from tests.ipu_compat.tf2.helpers import MICRO_BATCHES, X, Y, assert_weights, dataset, plain_loop

thorough = pytest.mark.thorough


def dense_layers(keras):
    return [keras.layers.Dense(4, "tanh", name="a"), keras.layers.Dense(4, name="b"), keras.layers.Dense(1, name="c")]


def functional(keras, stages=(0, 1, 1), kind=None):
    x = first = keras.Input(3)
    for layer, stage in zip(dense_layers(keras), stages):
        with keras.ipu.PipelineStage(stage):
            x = layer(x)
    return (kind or keras.Model)(first, x)


def sequential(keras, kind=None):
    return (kind or keras.Sequential)([keras.Input(3), *dense_layers(keras)])


def stages_of(model):
    return [entry.pipeline_stage for entry in model.get_pipeline_stage_assignment()]


def ops_by_stage(model):
    """The layers whose products the engine has put on each stage of the training step."""
    from pipestages import engine

    ((_, programs),) = model.train_function._runner._programs.values()
    (program,) = programs._built.values()
    origins, found = engine.find_built(program.op).flow.trace.origins, {}
    for op, origin in origins.items():
        if op.type == "MatMul" and origin.phase is engine.Phase.FORWARD:
            found.setdefault(origin.stage, []).append(op.name.split("/")[-2].rstrip("_0123456789"))
    return [sorted(found[stage]) for stage in sorted(found)]


def fit_as_plain_loop(keras, model, per_update, steps_per_execution, scale=1.0, **keywords):
    weights, losses = plain_loop(model, keras.optimizers.SGD(0.01, 0.9), per_update, scale)
    model.compile(keras.optimizers.SGD(0.01, 0.9), "mse", steps_per_execution=steps_per_execution)
    history = model.fit(dataset(), verbose=0, **keywords).history
    assert_weights(model, weights)
    assert_allclose(history["loss"], [losses.mean()], rtol=1e-4)
    assert model.optimizer.iterations == 16 // per_update
    return history


def test_a_replicated_pipeline_sums_and_counts_as_the_vendors(vendor):
    keras, calls = vendor.keras, []
    vendor.select(4)
    model = functional(keras)
    model.set_pipelining_options(2, pipeline_schedule=vendor.ipu.pipelining_ops.PipelineSchedule.Interleaved)
    callback = keras.callbacks.LambdaCallback(
        on_batch_begin=lambda step, logs: calls.append(step), on_batch_end=lambda step, logs: calls.append(step)
    )
    fit_as_plain_loop(keras, model, 4, 4, callbacks=[callback], steps_per_epoch=16)
    assert (calls, callback.params["steps"]) == ([0, 3, 4, 7], 8)
    assert ops_by_stage(model) == [["a"], ["b", "c"]]


@thorough
def test_validation_and_prediction_on_replicas(vendor, caplog):
    vendor.select(4)
    model = functional(vendor.keras)
    model.set_pipelining_options(2)
    history = fit_as_plain_loop(vendor.keras, model, 4, 2, validation_data=dataset(), validation_steps=12)
    predicted = model(X).numpy()
    assert_allclose(history["val_loss"], [((predicted - Y)[:24] ** 2).mean()], rtol=1e-4)
    assert_allclose(model.predict(X, batch_size=2, verbose=0), predicted, atol=1e-5)
    assert_allclose(model.predict(X[:18], batch_size=2, verbose=0), predicted[:16], atol=1e-5)
    assert "9 steps do not divide among 2 replicas" in caplog.text


@pytest.mark.parametrize(
    "ipus, count, options, scale",
    [
        (1, None, {}, 1),
        pytest.param(1, 4, {}, 1, marks=thorough),
        pytest.param(2, 2, {"gradient_accumulation_reduction_method": "mean"}, 1 / 2, marks=thorough),
        pytest.param(2, 2, {"experimental_normalize_gradients": True, "dtype": "float64"}, 1 / 4, marks=thorough),
        pytest.param(2, None, {"replicated_optimizer_state_sharding": True}, 1, marks=thorough),
    ],
)
def test_a_model_without_stages(vendor, ipus, count, options, scale):
    vendor.select(ipus)
    model = sequential(vendor.keras)
    model.set_gradient_accumulation_options(count, **options)
    fit_as_plain_loop(vendor.keras, model, ipus * (count or 1), 4, scale)


@thorough
def test_clipping_and_then_the_transformers_get_the_dense_sum(vendor):
    keras = vendor.keras
    model = keras.Sequential([keras.Input(1), keras.layers.Embedding(16, 1), keras.layers.Flatten()])
    model.set_pipeline_stage_assignment([0, 1])
    model.set_pipelining_options(4)

    def optimizer():
        made = keras.optimizers.SGD(0.5, 0.9, clipvalue=1.0)
        made.gradient_transformers = [lambda pairs: [(2 * gradient, variable) for gradient, variable in pairs]]
        return made

    ids = np.arange(32)[:, None] // 4
    weights, _ = plain_loop(model, optimizer(), 4, micro_batches=list(zip(np.split(ids, 16), np.split(Y, 16))))
    model.compile(optimizer(), "mse", steps_per_execution=8)
    model.fit(ids, Y, batch_size=2, shuffle=False, verbose=0)
    assert_weights(model, weights)


@thorough
def test_a_subclassed_model_with_stages_in_its_call(vendor):
    keras = vendor.keras

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = dense_layers(keras)

        def call(self, x):
            with keras.ipu.PipelineStage(0):
                x = self.b(self.a(x)) * 2
            with keras.ipu.PipelineStage(1):
                return self.c(self.b(x))

    vendor.select(2)
    model = Model()
    with pytest.raises(RuntimeError, match="has not been built"):
        model.get_pipeline_stage_assignment()
    model.build((2, 3))
    assert stages_of(model) == [0, 0, 0, 1, 1]
    model.set_pipelining_options(4)
    fit_as_plain_loop(keras, model, 4, 8)
    assert ops_by_stage(model) == [["a", "b"], ["b", "c"]]

    unbuilt = Model()
    unbuilt.compile(steps_per_execution=16)
    assert_allclose(unbuilt.predict(dataset(), verbose=0), unbuilt(X), atol=1e-5)
    assert stages_of(unbuilt) == [0, 0, 0, 1, 1]


def nested(keras):
    a, b, c = dense_layers(keras)
    inner, first = (
        keras.Sequential([keras.Input(4), b, keras.layers.ReLU(name="r")], name="inner"),
        keras.Input(3, name="x"),
    )
    return keras.Model(first, c(inner(inner(a(first)))), name="outer")


def test_the_entries_of_a_nested_model_and_their_summary(vendor):
    model, lines = nested(vendor.keras), []
    a, first, second, c = entries = model.get_pipeline_stage_assignment()
    assert isinstance(second, vendor.keras.ipu.FunctionalNestedModelPipelineStageAssignment)
    assert (second.nested_model.name, second.node_index, c.inbound_layers) == ("inner", 1, [second.nested_model])
    a.pipeline_stage, c.pipeline_stage = 0, 2
    for entry, stage in zip(first.pipeline_stage_assignments + second.pipeline_stage_assignments, [0, 1, 1, 2]):
        entry.pipeline_stage = stage
    model.set_pipeline_stage_assignment(entries[::-1])
    model.print_pipeline_stage_assignment_summary(print_fn=lines.append)
    assert [(line.split()[0], line.split()[-1]) for line in lines[3:]] == list(
        zip(["a", "inner/b", "inner/r", "inner/b", "inner/r", "c"], "001122")
    )
    model.reset_pipeline_stage_assignment()
    assert stages_of(model) == [None] * 4


@thorough
def test_a_nested_model_is_cut_within_and_mapped(vendor):
    model = nested(vendor.keras)
    a, first, second, c = entries = model.get_pipeline_stage_assignment()
    a.pipeline_stage, second.pipeline_stage, c.pipeline_stage = 0, 1, 2
    first.pipeline_stage_assignments[0].pipeline_stage, first.pipeline_stage_assignments[1].pipeline_stage = 0, 1
    model.set_pipeline_stage_assignment(entries)
    model.set_pipelining_options(4, device_mapping=[0, 1, 0], gradient_accumulation_reduction_method="running_mean")
    vendor.select(2, allow_recompute=True)
    fit_as_plain_loop(vendor.keras, model, 4, 4, scale=1 / 4)
    assert ops_by_stage(model) == [["a", "b"], ["b"], ["c"]]


def test_a_call_in_a_stage_goes_before_the_making_and_the_enclosing_model(vendor):
    keras, stage = vendor.keras, vendor.ipu.keras.PipelineStage
    with stage(0):
        a, b, _ = dense_layers(keras)
    inner, first = keras.Sequential([keras.layers.Dense(1)]), keras.Input(3)
    x = a(first)
    with stage(1):
        x = b(x)
    with stage(2):
        x = inner(x)
    assert stages_of(keras.Model(first, x)) == [0, 1, 2]


def with_own_steps(vendor):
    class Model(vendor.keras.Sequential):
        def train_step(self, data):
            with vendor.tf.GradientTape() as tape:
                loss = self.compiled_loss(data[1], self(data[0]))
            self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
            return {metric.name: metric.result() for metric in self.metrics}

        def predict_step(self, data):
            return -self(data)

    return sequential(vendor.keras, Model)


@thorough
def test_a_train_step_of_its_own_is_accumulated_and_replicated(vendor):
    vendor.select(2)
    model = with_own_steps(vendor)
    model.set_gradient_accumulation_options(2, "mean")
    fit_as_plain_loop(vendor.keras, model, 4, 4, scale=1 / 2)
    assert_allclose(model.predict(X, batch_size=2, verbose=0), -model(X), atol=1e-5)


@thorough
def test_layers_and_optimizers_write_to_outfeeds(vendor):
    keras, (values, gradients) = vendor.keras, [vendor.ipu.ipu_outfeed_queue.IPUOutfeedQueue() for _ in range(2)]

    class Outfeed(keras.layers.Layer):
        def call(self, x):
            values.enqueue({"x": x, "sum": vendor.ipu.cross_replica_ops.cross_replica_sum(x)})
            return x

    def outfed(pairs):
        gradients.enqueue(pairs[0][0])
        return pairs

    vendor.select(4)
    model = keras.Sequential([keras.Input(3), Outfeed(), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.set_pipeline_stage_assignment([0, 1])
    model.set_pipelining_options(4)
    model.compile(keras.optimizers.SGD(0.0, gradient_transformers=[outfed]), "mse", steps_per_execution=4)
    model.fit(dataset(), verbose=0)
    found, by_replica = values.dequeue(), X.reshape(8, 2, 2, 3)
    assert_allclose(found["x"], by_replica)
    assert_allclose(found["sum"][:, 1], by_replica.sum(1), atol=1e-6)
    sums = [[-x.T @ y] * 2 for x, y in zip(np.split(X, 2), np.split(Y, 2))]
    assert_allclose(gradients.dequeue(), sums, atol=1e-5)


@thorough
def test_batch_norm_is_pooled_over_replicas(vendor):
    keras, layers = vendor.keras, vendor.keras.layers
    norm = [layers.Dense(2), layers.Reshape((1, 1, 2)), layers.BatchNormalization(), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input(3), *norm])
    pairs = list(zip(np.split(X, 8), np.split(Y, 8)))
    weights, _ = plain_loop(model, keras.optimizers.SGD(0.01), 1, 2, pairs)
    vendor.select(2, **{"norms.experimental.distributed_batch_norm_replica_group_size": 2})
    model.compile(keras.optimizers.SGD(0.01), "mse")
    model.fit(dataset(), verbose=0)
    for weight, expected in zip(model.weights, weights):
        if weight.trainable:
            assert_allclose(weight, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["model.h5", *(pytest.param(n, marks=thorough) for n in ["model.keras", "saved"])])
@pytest.mark.parametrize("make", [functional, sequential])
def test_stages_and_options_are_saved_with_the_model(vendor, tmp_path, make, name):
    keras, model, path = vendor.keras, make(vendor.keras), str(tmp_path / name)
    model.set_pipeline_stage_assignment([0, 0, 1])
    model.set_pipelining_options(4, device_mapping=[1, 0])
    model.save(path)
    loaded = keras.models.load_model(path)
    assert stages_of(loaded) == [0, 0, 1]
    assert loaded.get_config()["ipu_compat"]["pipelining"] == [4, "", {"device_mapping": [1, 0]}]
    ipu_compat.uninstall()
    assert_allclose(keras.models.load_model(path)(X), model(X))


def test_a_model_from_outside_the_scope_is_keras_own(vendor):
    with vendor.ipu.ipu_strategy.IPUStrategy(enable_keras_extensions=False).scope():
        model = sequential(vendor.keras)
        with pytest.raises(AttributeError, match="made in an IPUStrategy's scope"):
            model.set_pipelining_options(2)
        weights, _ = plain_loop(model, vendor.keras.optimizers.SGD(), 1, micro_batches=MICRO_BATCHES[:3])
        model.compile(vendor.keras.optimizers.SGD(), "mse", steps_per_execution=2)
        model.fit(dataset().take(3), verbose=0)
    assert_weights(model, weights)


def test_tuning_says_that_it_has_no_effect(vendor, caplog):
    model = sequential(vendor.keras)
    for name in ("infeed_queue_options", "outfeed_queue_options", "asynchronous_callbacks", "replication_options"):
        getattr(model, f"set_{name}")(anything=1)
        assert f"set_{name} has no effect" in caplog.text


def test_mistakes_in_the_stages_and_options(vendor):
    model = sequential(vendor.keras)
    for assignment, phrase in [
        ([0, 1], "has 2 entries, but the model calls 3"),
        ([0, None, 1], "'b' has no pipeline stage"),
        ([0, 0.5, 1], "whole number"),
        ([0, 2, 2], "stage 1 has no layers"),
        ([1, 0, 1], "'b' in pipeline stage 0 has a dependency from 'a'"),
        ("011", "needs to be a list"),
        (sequential(vendor.keras).get_pipeline_stage_assignment(), "no entry for 'a'"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            model.set_pipeline_stage_assignment(assignment)
    for options in [{"repeat_count": 2}, {"device_mapping": 3}, {"gradient_accumulation_steps_per_replica": 0}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            model.set_pipelining_options(**options)
    with pytest.raises(NotSupported, match="export_for_ipu_serving is not supported.*model.save"):
        model.export_for_ipu_serving("folder")


def test_what_the_vendor_refuses_to_train(vendor):
    def refuses(kind, phrase, model, count=2, **compiled):
        model.set_pipeline_stage_assignment([0, 1, 1])
        model.set_pipelining_options(count)
        model.compile("sgd", "mse", **{"steps_per_execution": 2, **compiled})
        with pytest.raises(kind, match=phrase):
            model.fit(dataset(), verbose=0)

    keras = vendor.keras
    refuses(RuntimeError, "is 2, but it must be a multiple of gradient_accumulation", sequential(keras), 4)
    refuses(
        ValueError, "16 steps, which must be a multiple of steps_per_exec", sequential(keras), steps_per_execution=6
    )
    refuses(ValueError, "needs set_pipelining_options", sequential(keras), None)
    refuses(ValueError, "run_eagerly", sequential(keras), run_eagerly=True)
    refuses(NotSupported, "train_step of its own", with_own_steps(vendor))
    vendor.select(1)
    refuses(vendor.tf.errors.InternalError, "spans 2", sequential(keras))


@thorough
def test_without_hardware_limits_an_epoch_ends_with_a_short_update(vendor):
    ipu_compat.install(hardware_limits=False)
    model = functional(vendor.keras)
    model.set_pipelining_options(3)
    weights, _ = plain_loop(model, vendor.keras.optimizers.SGD(), 3)
    model.compile(vendor.keras.optimizers.SGD(), "mse", steps_per_execution=6)
    model.fit(dataset(), verbose=0)
    assert_weights(model, weights)
