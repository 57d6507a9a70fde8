"""Models, losses and state on which a pipeline could silently differ from Keras' own `fit`."""

import numpy as np
import pytest

from pipestages.compose.keras import PipelinedModel
from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1, tf
from tests.compose.keras.helpers import EAGERLY, assert_close, assert_same_weights, fit_both, numbers, twins, two_dense

pytestmark = pytest.mark.skipif(IS_TF1, reason="these use TensorFlow 2's operators, or Keras' later features")
thorough = pytest.mark.thorough
X, Y = numbers(7, 3), numbers(7, 1, seed=1)
WORDS = np.array([[1, 0, 0, 0], [2, 0, 0, 0], [1, 2, 3, 4], [4, 3, 2, 0], [0, 0, 0, 0], [0, 0, 0, 0], [3, 3, 0, 0]])
MARKED = np.where(WORDS > 0, WORDS % 3, -100)


def tagger(keras, loss, mask_zero=False):
    def build():
        layers = [keras.layers.Embedding(5, 3, mask_zero=mask_zero), keras.layers.Dense(3, name="last")]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
        model.compile(keras.optimizers.SGD(0.5), loss, **EAGERLY)
        return model

    return build


def each_token(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=tf.maximum(tf.cast(labels, tf.int32), 0), logits=logits
    )


def by_hand(labels, logits):
    kept = tf.cast(labels != -100, tf.float32)
    return tf.reduce_sum(each_token(labels, logits) * kept) / tf.reduce_sum(kept)


LOSSES = {
    "a mask": lambda losses: losses.SparseCategoricalCrossentropy(True),
    "ignore_class": lambda losses: losses.SparseCategoricalCrossentropy(True, ignore_class=-100),
    "a sum": lambda losses: losses.SparseCategoricalCrossentropy(True, ignore_class=-100, reduction="sum"),
    "a mean by hand": lambda _: by_hand,
    "a selection": lambda _: lambda y, logits: tf.reduce_mean(tf.boolean_mask(each_token(y, logits), y != -100)),
    "a root": lambda _: lambda y, logits: tf.sqrt(by_hand(y, logits)),
    "a variance": lambda _: lambda y, logits: tf.math.reduce_variance(each_token(y, logits)),
    "a batch size": lambda _: lambda y, logits: tf.reduce_sum(logits**2) / tf.cast(tf.shape(y)[0] - 1, tf.float32),
}


@pytest.mark.parametrize(
    "name", [n if n in ("a mask", "a mean by hand") else pytest.param(n, marks=pytest.mark.exhaustive) for n in LOSSES]
)
def test_padded_sequences_of_unequal_length(keras, name):
    y = np.maximum(MARKED, 0) if name == "a mask" else MARKED
    fit_both(tagger(keras, LOSSES[name](keras.losses), name == "a mask"), WORDS, y)


@thorough
@pytest.mark.parametrize("name", ["a mask", "ignore_class"])
def test_micro_batches_that_are_padded_to_lengths_of_their_own(keras, name):
    plain, model = twins(tagger(keras, LOSSES[name](keras.losses), name == "a mask"))
    x, y = WORDS[:4], np.maximum(MARKED[:4], 0 if name == "a mask" else -100)
    wrapper = PipelinedModel(model, ["last"])
    wrapper.set_pipelining_options(2)
    wrapper.fit((part for part in [(x[:2, :1], y[:2, :1]), (x[2:], y[2:])]), verbose=0)
    plain.train_on_batch(x, y)
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    "loss, message",
    [
        (lambda y, p: tf.reduce_max(y - p), r"\(Max\) reduces over the examples"),
        (lambda y, p: tf.reduce_mean(tf.matmul(p, p, transpose_b=True)), "compares or orders"),
        (lambda y, p: tf.reduce_mean(tf.cumsum(p)), "compares or orders"),
        (tf.function(lambda y, p: tf.reduce_mean(p)), "Write it without that tf.function"),
    ],
)
def test_a_loss_that_cannot_be_put_together_is_refused_before_a_weight_changes(any_keras, loss, message):
    plain, model = twins(two_dense(any_keras, loss=lambda y, p: loss(y, p)))
    wrapper = PipelinedModel(model, ["last"])
    wrapper.set_pipelining_options(2)
    with pytest.raises(UserError, match=message):
        wrapper.fit(X, Y, batch_size=2, verbose=0)
    assert_same_weights(model, plain)


def test_overrides_of_call_and_compute_loss_and_a_layer_s_own_losses(keras):
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(0.01 * tf.reduce_sum(x**2) + tf.reduce_mean(tf.abs(x)))
            return x

    class Own(keras.Model):
        def call(self, inputs, training=None):
            return 2 * super().call(inputs, training=training)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(x * y_pred)

    def build():
        start = keras.Input((3,))
        hidden = keras.layers.Dense(4, activity_regularizer=keras.regularizers.l2(0.1))(start)
        model = Own(start, keras.layers.Dense(1, name="last")(Penalty()(hidden)))
        model.compile(keras.optimizers.SGD(0.02), "mse", **EAGERLY)
        return model

    fit_both(build, X, Y)


@thorough
def test_float64_keeps_its_digits(keras):
    given = keras.Input((1,), dtype="float64")
    since = keras.layers.Lambda(lambda time: time - 1.7e9, dtype="float64")(given)
    last = keras.layers.Dense(1, kernel_initializer="ones", dtype="float64", name="last")
    times = tf.data.Dataset.from_tensor_slices(1.7e9 + np.arange(1.0, 5.0)[:, None]).batch(2)
    assert PipelinedModel(keras.Model(given, last(since)), ["last"]).predict(times).ravel().tolist() == [1, 2, 3, 4]


@thorough
def test_mixed_float16_skips_the_steps_that_keras_skips(keras):
    def optimizer():
        return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=2.0**19)

    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        plain, model = twins(two_dense(keras, optimizer))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    before, wrapper = plain.get_weights()[0], PipelinedModel(model, ["last"])
    wrapper.set_pipelining_options(2)
    wrapper.fit(X[:4], Y[:4], batch_size=2, epochs=9, shuffle=False, verbose=0)
    plain.fit(X[:4], Y[:4], batch_size=4, epochs=9, shuffle=False, verbose=0)
    scales = [getattr(one.optimizer, "loss_scale", None) or one.optimizer.dynamic_scale for one in (model, plain)]
    assert scales[0].numpy() == scales[1].numpy() < 2.0**19
    assert np.abs(plain.get_weights()[0] - before).max() > 0.05
    for found, expected in zip(model.get_weights(), plain.get_weights()):
        np.testing.assert_allclose(found, expected, atol=3e-3)


@pytest.mark.thorough
def test_state_of_any_kind_on_replicas_is_that_of_one_replica(keras):
    class Extremes(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="extremes")
            self.least = self.add_weight(name="least", shape=(), initializer=keras.initializers.Constant(9.0))
            self.last = self.add_weight(name="last", shape=(), initializer="zeros", dtype="int64")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.least.assign(tf.minimum(tf.convert_to_tensor(self.least), tf.reduce_min(y_true)))
            self.last.assign(tf.convert_to_tensor(self.last) * 2 + tf.cast(y_true[0, 0] > 0, tf.int64))

        def result(self):
            return {"least": tf.convert_to_tensor(self.least), "signs": tf.convert_to_tensor(self.last)}

        def reset_state(self):
            self.least.assign(9.0)

    def fit(count, replicas):
        keras.utils.set_random_seed(0)
        noise = [keras.layers.Dropout(0.5)] if hasattr(keras, "ops") else []  # Keras 3 keeps its seeds in variables
        layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), *noise, keras.layers.Dense(1, name="last")]
        model = PipelinedModel(keras.Sequential([keras.Input((3,)), *layers]), ["last"])
        model.set_pipelining_options(count, replicas=replicas)
        model.compile("sgd", "mse", metrics=[Extremes()])
        return model, model.fit(numbers(16, 3), y, batch_size=2, shuffle=False, verbose=0).history

    y = numbers(16, 1, seed=1)
    (one, expected), (two, found) = fit(4, 1), fit(2, 2)
    assert_same_weights(two, one)
    assert found["signs"] == expected["signs"] == [int("".join(str(int(v > 0)) for v in y[::2, 0]), 2)]
    assert_close(found["least"], y.min())


@thorough
def test_each_replica_draws_masks_of_its_own(keras):
    model = PipelinedModel([[keras.layers.Dense(32, kernel_initializer="ones")], [keras.layers.Dropout(0.5)]])
    model.set_pipelining_options(1, replicas=2)
    model.compile(keras.optimizers.SGD(1.0), lambda y, p: tf.reduce_sum(p, -1))
    model.fit(np.ones([2, 1]), np.ones([2, 1]), batch_size=1, verbose=0)
    assert set(model.get_weights()[1]) == {0, -1, -2}  # by how many of the two kept each unit


@thorough
def test_a_stateful_layer_carries_its_state_along_and_is_refused_on_replicas(keras):
    def build():
        start = keras.Input((2, 3), batch_size=2)
        model = keras.Model(start, keras.layers.Dense(1, name="last")(keras.layers.SimpleRNN(3, stateful=True)(start)))
        model.compile("sgd", "mse", **EAGERLY)
        return model

    (plain, model), x = twins(build), numbers(8, 2, 3)
    wrapper = PipelinedModel(model, ["last"])
    wrapper.set_pipelining_options(2)
    assert_close(
        wrapper.evaluate(x, x[:, 0, :1], batch_size=2), plain.evaluate(x, x[:, 0, :1], batch_size=2, verbose=0)
    )
    wrapper.set_pipelining_options(2, replicas=2)
    with pytest.raises(UserError, match="each micro-batch needs what the one before has left in it"):
        wrapper.fit(x, x[:, 0, :1], batch_size=2, verbose=0)
