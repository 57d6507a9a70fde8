"""Every weight, against Keras' own training without a pipeline."""

import numpy as np
import pytest

from pipestages.compose.keras import PipelinedModel
from pipestages.tfcompat import IS_TF1, tf
from tests.compose.keras.helpers import (
    EAGERLY,
    assert_close,
    assert_same_history,
    assert_same_weights,
    numbers,
    pipelined,
    twins,
)


def test_a_functional_model_with_shared_and_nested_layers_and_a_short_last_step(keras):
    layers = keras.layers

    def build():
        left, right = keras.Input((3,), name="left"), keras.Input((3,), name="right")
        shared = layers.Dense(4, activation="tanh", kernel_regularizer=keras.regularizers.l2(0.1), name="shared")
        inner = keras.Input((4,))
        nested = keras.Model(inner, layers.Dense(4, activation=tf.nn.swish)(inner), name="nested")
        skip = shared(left)
        joined = layers.Add(name="join")([nested(skip), shared(right)])
        kind = layers.Dense(3, activation="softmax", name="kind")(joined)
        size = layers.Dense(1, name="size")(layers.Multiply(name="gate")([joined, skip]))
        model = keras.Model([left, right], [kind, size])
        losses, optimizer = ["sparse_categorical_crossentropy", "mse"], keras.optimizers.Adam(0.01, clipnorm=0.5)
        model.compile(optimizer, losses, loss_weights=[1.0, 0.5], metrics=[["accuracy"], ["mae"]], **EAGERLY)
        return model

    plain, model = twins(build)
    wrapper = pipelined(model, {"shared": [0, 1], "nested": 1, "join": 1, "kind": 1, "gate": 2, "size": 2}, 3)
    x, y = {"left": numbers(17, 3), "right": numbers(17, 3, seed=1)}, [np.arange(17) % 3, numbers(17, 1, seed=2)]
    expected = plain.fit(x, y, batch_size=12, epochs=2, shuffle=False, verbose=0)
    found = wrapper.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(model, plain)
    assert set(found.history) == set(expected.history)
    # In each output's own loss, 1.15's Keras counts a short batch as much as a full one.
    for name in [name for name in expected.history if not (IS_TF1 and name.endswith("_loss"))]:
        assert_close(found.history[name], expected.history[name], name)
    for output, reference in zip(wrapper.predict(x, batch_size=4), plain.predict(x, verbose=0)):
        assert_close(output, reference)

    # The optimizer's state is the model's too, so Keras can carry on where the pipeline stopped.
    for one in (plain, model):
        one.train_on_batch(x, y)
    assert_same_weights(model, plain)


def test_batch_norm_statistics_the_training_flag_and_callbacks(keras):
    layers = keras.layers

    def build():
        model = keras.Sequential(
            [
                layers.Dense(4, input_shape=(3,), activity_regularizer=keras.regularizers.l2(0.1), name="first"),
                layers.BatchNormalization(momentum=0.5, name="norm"),
                layers.Dense(4, trainable=False, name="frozen"),
                layers.Dense(1, kernel_constraint=keras.constraints.MaxNorm(0.3), name="last"),
            ]
        )
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", weighted_metrics=["mae"], **EAGERLY)
        return model

    def fit(model):
        rates = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (1 + epoch))
        x, y, weights = numbers(11, 3), numbers(11, 1, seed=1), np.linspace(0.5, 2, 11)
        held_out = numbers(7, 3, seed=2), numbers(7, 1, seed=3)
        return model.fit(x, y, 4, 2, 0, [rates], validation_data=held_out, sample_weight=weights, shuffle=False)

    plain, model = twins(build)
    assert_same_history(fit(pipelined(model, {"first": 0, "norm": 0, "frozen": 1, "last": 1}, 1)), fit(plain))
    assert_same_weights(model, plain)


def test_a_mask_crosses_a_cut_to_a_recurrent_layer(keras):
    def build():
        words = keras.Input((4,), dtype="int32")
        embedded = keras.layers.Embedding(5, 3, mask_zero=True, name="embed")(words)
        model = keras.Model(words, keras.layers.SimpleRNN(2, name="read")(embedded))
        model.compile(keras.optimizers.SGD(0.5), "mse", **EAGERLY)
        return model

    plain, model = twins(build)
    x, y = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [4, 4, 1, 2], [2, 3, 1, 0]]), numbers(4, 2)
    plain.train_on_batch(x, y)
    pipelined(model, {"embed": 0, "read": 1}, 2).fit(x, y, batch_size=2, verbose=0)
    assert_same_weights(model, plain)


def test_replicas_and_repeats_count_each_example_of_a_dataset_once(any_keras):
    keras = any_keras

    def build():
        first = keras.layers.Dense(3, input_shape=(3,), name="first")
        model = keras.Sequential([first, keras.layers.Dense(1, activation="sigmoid", name="last")])
        seen = keras.metrics.TruePositives(thresholds=0.0, name="seen")
        model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", metrics=[seen], **EAGERLY)
        return model

    plain, model = twins(build)
    x, y = numbers(29, 3), np.ones([29, 1], "float32")
    wrapper = pipelined(model, {"first": 0, "last": 1}, 2, replicas=2, repeat_count=2)
    found = wrapper.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(2), verbose=0)
    assert found.history["seen"] == [29]
    assert_same_history(found, plain.fit(x, y, batch_size=8, shuffle=False, verbose=0))
    assert_same_weights(model, plain)


def test_a_planned_model_trains_as_keras_does_and_takes_steps_of_an_endless_dataset(keras):
    def build():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, name="first"), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", **EAGERLY)
        return model

    plain, model = twins(build)
    wrapper, x, y = PipelinedModel(model), numbers(8, 3), numbers(8, 1, seed=1)
    wrapper.set_pipelining_options(4)
    plan = wrapper.auto_plan(x, y, batch_size=2, devices=2)
    assert wrapper.assignment().stages == plan.stages
    wrapper.fit(x, y, batch_size=2, epochs=2, verbose=0)
    plain.fit(x, y, batch_size=8, epochs=2, verbose=0)
    assert_same_weights(model, plain)
    endless = tf.data.Dataset.from_tensor_slices(x).repeat().batch(3)
    assert_close(wrapper.predict(endless, steps=2), plain.predict_on_batch(x[:6]))


@pytest.mark.skipif(IS_TF1, reason="its Keras has no weight decay, and refuses a weight without a gradient")
def test_decay_leaves_a_layer_alone_that_cannot_reach_the_loss(keras):
    def build():
        frozen = [keras.layers.Dense(4, name="base"), keras.layers.Lambda(tf.stop_gradient, (4,), name="stop")]
        model = keras.Sequential([keras.Input((3,)), *frozen, keras.layers.Dense(1, name="head")])
        model.compile(keras.optimizers.AdamW(0.1, weight_decay=0.5), "mse", **EAGERLY)
        return model

    (plain, model), x, y = twins(build), numbers(8, 3), numbers(8, 1)
    plain.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    pipelined(model, {"base": 0, "stop": 0, "head": 1}, 2).fit(x, y, batch_size=2, shuffle=False, verbose=0)
    assert_same_weights(model, plain)
