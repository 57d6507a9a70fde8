"""The gradients that are written by hand, against TensorFlow's own of the textbook forms."""

import math

import numpy as np
import pytest

from bert.architecture import formulas
from pipestages.tfcompat import tf

LABELS = [6, 0, 3, 3]


def textbook_norm(x):
    mean, variance = tf.nn.moments(x, [1], keep_dims=True)
    return (x - mean) / tf.sqrt(variance + 0.1)


PAIRS = {
    "gelu": (formulas.gelu, lambda x: x / 2 * (1 + tf.erf(x / math.sqrt(2)))),
    "approximate gelu": (
        formulas.approximate_gelu,
        lambda x: x / 2 * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "norm": (lambda x: formulas.normalise(x, 0.1), textbook_norm),
    "cross-entropy": (
        lambda x: formulas.cross_entropy(x, tf.constant(LABELS, tf.int64)),
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(labels=LABELS, logits=x),
    ),
}


def value_and_gradient(function, x):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.constant(x)
        y = function(x)
        weights = np.random.RandomState(1).normal(size=y.shape.as_list())
        return session.run([y, tf.gradients(y, x, tf.constant(weights, x.dtype))[0]])


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_gradients_are_the_textbook_ones(name):
    formula, textbook = PAIRS[name]
    x = np.random.RandomState(0).normal(size=(4, 7)) * [[0], [1], [3], [1000]]
    for ours, theirs in zip(value_and_gradient(tf.custom_gradient(formula), x), value_and_gradient(textbook, x)):
        np.testing.assert_allclose(ours, theirs, atol=1e-10, equal_nan=False)


@pytest.mark.parametrize("formula", [formulas.gelu, formulas.approximate_gelu])
def test_gelu_of_large_values_stays_finite_in_float16(formula):
    x = np.float16([-250, -100, 100, 250])
    for ours, relus in zip(value_and_gradient(tf.custom_gradient(formula), x), value_and_gradient(tf.nn.relu, x)):
        np.testing.assert_array_equal(ours, relus)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_outside_the_vocabulary_is_refused(label):
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not index"):
        value_and_gradient(lambda x: formulas.cross_entropy(x, tf.constant([label, 0]))[0], np.zeros((2, 3)))
