"""The arguments and methods of Keras' training, and cuts in any model."""

import numpy as np
import pytest

from pipestages import engine
from pipestages.compose.keras import LayerAssignment, PipelinedModel
from pipestages.compose.keras.tasks import Mode
from pipestages.tfcompat import IS_TF1, tf
from tests.compose.keras.helpers import (
    EAGERLY,
    assert_close,
    assert_same_history,
    assert_same_weights,
    fit_both,
    numbers,
    twins,
    two_dense,
)

thorough = pytest.mark.thorough
current = pytest.mark.skipif(IS_TF1, reason="for the Keras of TensorFlow 2")
X, Y, LABELS = numbers(16, 3), numbers(16, 1, seed=1), np.arange(16) % 3


def wrapped(build, count=2, **options):
    plain, model = twins(build)
    wrapper = PipelinedModel(model, ["last"])
    wrapper.set_pipelining_options(count, **options)
    return plain, wrapper


def test_class_weights_and_a_validation_split(keras):
    build = two_dense(keras, loss="sparse_categorical_crossentropy", outputs=3, activation="softmax")
    fit_both(build, X, LABELS, class_weight={0: 1.0, 1: 3.0, 2: 0.5}, validation_split=0.25, validation_freq=2)


@thorough
@current
@pytest.mark.parametrize("kind", ["generator", "sequence", "dataset of unknown length"])
def test_streams_of_micro_batches(keras, kind):
    def stream(size, kind=kind):
        batches = [(X[first : first + size], Y[first : first + size]) for first in range(0, 16, size)]
        members = {"__len__": lambda _: len(batches), "__getitem__": lambda _, index: batches[index]}
        if kind == "sequence":
            return type("Batches", (keras.utils.Sequence,), members)()
        if kind == "generator":
            return (batch for _ in range(9) for batch in batches)
        return tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda *_: True).batch(size)

    plain, wrapper = wrapped(two_dense(keras))
    arguments = {"epochs": 2, "shuffle": False, "verbose": 0, "validation_steps": 2}
    arguments.update({"steps_per_epoch": 3} if kind == "generator" else {})
    again = "sequence" if kind == "generator" else kind  # each validation would lose what Keras has read ahead
    found = wrapper.fit(stream(2), validation_data=stream(2, again), **arguments)
    assert_same_history(found, plain.fit(stream(4), validation_data=stream(4, again), **arguments))
    assert_same_weights(wrapper, plain)


@thorough
def test_single_batches_calls_and_saving(keras, tmp_path):
    plain, wrapper = wrapped(two_dense(keras, "adam", metrics=["mae"]))
    assert_close(wrapper.train_on_batch(X[:5], Y[:5]), plain.train_on_batch(X[:5], Y[:5]))
    assert_close(wrapper.test_on_batch(X, Y), plain.test_on_batch(X, Y))
    assert_close(wrapper.predict_on_batch(X), plain.predict_on_batch(X))
    assert_close(wrapper.evaluate(X, Y, batch_size=2, steps=3), plain.evaluate(X[:6], Y[:6], verbose=0))
    if not IS_TF1:
        assert_close(wrapper(X), plain(X))
        wrapper.save(str(tmp_path / "model.keras"))
        assert_same_weights(keras.models.load_model(str(tmp_path / "model.keras")), plain)


@thorough
@current
def test_several_steps_for_each_execution(keras):
    heard = []
    callback = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: heard.append(batch))
    plain, wrapper = wrapped(two_dense(keras))
    wrapper.compile("sgd", "mse", steps_per_execution=3)
    wrapper.fit(X, Y, batch_size=2, shuffle=False, verbose=0, callbacks=[callback])
    plain.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert heard == [2, 3]
    assert_same_weights(wrapper, plain)


@current
@pytest.mark.parametrize("failure", ["a power cut", pytest.param("a failed write", marks=thorough)])
def test_a_backup_resumes_an_interrupted_fit(keras, tmp_path, failure):
    def fail(epoch, logs):
        if epoch == 2 and failure == "a power cut":
            raise InterruptedError

    def fit(model, callbacks=()):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "lr[0.1]" if hasattr(keras, "ops") else tmp_path))
        return model.fit(X, Y, 2, 4, 0, [backup, *callbacks], shuffle=False)

    build = two_dense(keras, lambda: keras.optimizers.SGD(0.05, momentum=0.5))
    (plain, first), (_, second) = wrapped(build), wrapped(build)
    (tmp_path / "2").write_text("a file where the third epoch's folder should be")
    saving = keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}" / "m.weights.h5"), save_weights_only=True)
    with pytest.raises((OSError, tf.errors.OpError)):
        fit(first, [keras.callbacks.LambdaCallback(on_epoch_begin=fail) if failure == "a power cut" else saving])
    assert fit(second).epoch == [2, 3]
    plain.fit(X, Y, batch_size=4, epochs=4, shuffle=False, verbose=0)
    assert_same_weights(second, plain)


def nested(keras):
    """A subclassed model around a functional backbone, with a tied layer."""

    class Task(keras.Model):
        def __init__(self):
            super().__init__()
            self.tied = keras.layers.Dense(3, name="tied")
            start = x = keras.Input((3,))
            for number in range(3):
                x = keras.layers.Add()([x, keras.layers.Dense(3, activation="tanh", name=f"block_{number}")(x)])
            self.backbone = keras.Model(start, x, name="encoder")
            self.heads = [keras.layers.Dense(1)]

        def call(self, x):
            return self.heads[0](self.tied(self.backbone(self.tied(x)) + x))

    model = Task()
    model.compile(keras.optimizers.SGD(0.02), "mse", **EAGERLY)
    model.predict_on_batch(X)
    return model


def products_of_each_stage(wrapper):
    (program,) = wrapper._runner._programs[Mode.FIT][1]._built.values()
    origins = engine.find_built(program.op).flow.trace.origins.items()
    return np.bincount([at.stage for op, at in origins if op.type == "MatMul" and at.stage >= 0]).tolist()


def test_cuts_by_path_in_a_subclassed_and_nested_model(keras):
    _, wrapper = fit_both(lambda: nested(keras), X, Y, cuts=["backbone/block_1", "tied#1", "heads/0"])
    assert products_of_each_stage(wrapper) == [2, 2, 1, 1]


@thorough
def test_entries_for_the_layers_of_a_nested_model(keras):
    plain, model = twins(lambda: nested(keras))
    inner = [LayerAssignment(layer, int(number > 1)) for number, layer in enumerate(model.backbone.layers[1:])]
    wrapper = PipelinedModel(model)
    outer = [LayerAssignment(model.tied, 0), LayerAssignment(model.tied, 2, 1), LayerAssignment(model.heads[0], 2)]
    wrapper.set_pipeline_stage_assignment(inner + outer)
    wrapper.set_pipelining_options(2)
    wrapper.fit(X, Y, batch_size=2, shuffle=False, verbose=0)
    plain.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(model, plain)
    assert products_of_each_stage(wrapper) == [2, 2, 2]


@thorough
def test_the_planner_cuts_inside_a_nested_model(keras):
    plain, model = twins(lambda: nested(keras))
    wrapper = PipelinedModel(model)
    wrapper.set_pipelining_options(2)
    plan = wrapper.auto_plan(X, Y, batch_size=2)
    assert {"encoder/block_1", "tied#1"} <= {name for stage in plan.stages for name in stage}
    assert_same_weights(model, plain)
    wrapper.fit(X, Y, batch_size=2, shuffle=False, verbose=0)
    plain.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(model, plain)
