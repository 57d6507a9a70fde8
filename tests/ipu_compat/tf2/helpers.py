"""Data, and the plain loop that has the vendor's meaning of a weight update."""

import numpy as np
from numpy.testing import assert_allclose

from pipestages.tfcompat import tf

X, Y = (np.random.RandomState(seed).randn(32, width).astype("float32") for seed, width in [(0, 3), (1, 1)])
MICRO_BATCHES = [(X[first : first + 2], Y[first : first + 2]) for first in range(0, 32, 2)]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(2, drop_remainder=True)


def plain_loop(model, optimizer, per_update, scale=1.0, micro_batches=MICRO_BATCHES):
    """The weights that it ends with, and each micro-batch's mean squared error. The model is left as it was."""
    start, losses = [weight.numpy() for weight in model.variables], []
    for first in range(0, len(micro_batches), per_update):
        with tf.GradientTape() as tape:
            own = [tf.reduce_mean((model(x, training=True) - y) ** 2) for x, y in micro_batches[first:][:per_update]]
            total = scale * tf.add_n(own)
        gradients = map(tf.convert_to_tensor, tape.gradient(total, model.trainable_variables))
        optimizer.apply_gradients(list(zip(gradients, model.trainable_variables)))
        losses += [loss.numpy() for loss in own]
    end = [weight.numpy() for weight in model.variables]
    for weight, value in zip(model.variables, start):
        weight.assign(value)
    return end, np.array(losses)


def assert_weights(model, expected):
    assert len(model.variables) == len(expected)
    for weight, value in zip(model.variables, expected):
        assert_allclose(weight.numpy(), value, rtol=1e-4, atol=1e-5, err_msg=weight.name)
