"""The vendor's recurrent layers, against loops in NumPy."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pipestages.tfcompat import tf
from tests.ipu_compat.programs import Program, compiled, descent, started

RANDOM = np.random.RandomState(0)
X, START, SCORES = RANDOM.randn(4, 2, 3), RANDOM.randn(2, 5), RANDOM.rand(4, 2)  # 4 steps, 2 examples, 5 units
LENGTHS = np.array([4, 2], "int32")


@pytest.fixture
def make(ipu):
    layers = importlib.import_module("ipu_tensorflow_addons.v1.layers")
    assert (
        layers.PopnnLSTM is ipu.rnn_ops.PopnnLSTM is importlib.import_module("ipu_tensorflow_addons").layers.PopnnLSTM
    )
    biases = tf.random_normal_initializer(seed=1)
    return lambda kind, **more: getattr(layers, kind)(5, tf.float64, seed=0, bias_initializer=biases, **more)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(kernel, biases, lengths=4, c=0 * START, h=0 * START):
    outputs = []
    for step, x in enumerate(X):
        live = np.reshape(step < lengths, [-1, 1])
        enter, forget, candidate, leave = np.split(np.hstack([x, h]) @ kernel + biases.ravel(), 4, 1)
        c = np.where(live, sigmoid(forget) * c + sigmoid(enter) * np.tanh(candidate), c)
        h = np.where(live, sigmoid(leave) * np.tanh(c), h)
        outputs.append(h * live)
    return np.array(outputs), (c, h)


def gru(kernel, biases, lengths=4, h=0 * START, scores=0 * SCORES):
    outputs, (update, reset, candidate) = [], np.split(kernel, 3, 1)
    both = biases.sum(1) if biases.ndim == 3 else biases
    for step, x in enumerate(X):
        live = np.reshape(step < lengths, [-1, 1])
        u = sigmoid(np.hstack([x, h]) @ update + both[0]) * (1 - scores[step, :, None])
        r = sigmoid(np.hstack([x, h]) @ reset + both[1])
        if biases.ndim == 3:
            new = np.tanh(x @ candidate[:3] + biases[2, 0] + r * (h @ candidate[3:] + biases[2, 1]))
        else:
            new = np.tanh(np.hstack([x, r * h]) @ candidate + biases[2])
        h = np.where(live, u * h + (1 - u) * new, h)
        outputs.append(h * live)
    return np.array(outputs), h


@pytest.mark.parametrize(
    "name, options, arguments, formula",
    [
        ("PopnnLSTM", {}, [(START, -START)], lambda *weights: lstm(*weights, c=START, h=-START)),
        ("PopnnDynamicLSTM", {}, [LENGTHS], lambda *weights: lstm(*weights, LENGTHS)),
        ("PopnnGRU", {}, [], gru),
        ("PopnnGRU", {"reset_after": True}, [START], lambda *weights: gru(*weights, h=START)),
        ("PopnnDynamicGRU", {}, [LENGTHS, START], lambda *weights: gru(*weights, LENGTHS, START)),
        ("PopnnAUGRU", {}, [LENGTHS, SCORES], lambda *weights: gru(*weights, LENGTHS, scores=SCORES)),
    ],
)
def test_outputs_and_state(make, name, options, arguments, formula):
    layer = make(name, **options)
    results, session = layer(X, *arguments), started()
    for found, expected in zip(session.run(results), formula(*session.run(layer.variables))):
        assert_allclose(found, expected, atol=1e-12)


def test_batch_major_input_and_a_second_call_share_the_variables(make):
    layer = make("PopnnAUGRU", name="attention")
    results = [layer(X, LENGTHS, SCORES)[0], layer(X.transpose(1, 0, 2), LENGTHS, SCORES.T, time_major=False)[0]]
    by_time, by_batch = started().run(results)
    assert_allclose(by_batch, by_time.transpose(1, 0, 2))
    assert [variable.op.name for variable in tf.global_variables()] == ["attention/kernel", "attention/biases"]


@pytest.mark.parametrize("pipelined", [False, True])
def test_training_follows_the_formulas_slope(ipu, make, pipelined):
    layer, optimizer = make("PopnnLSTM"), tf.train.GradientDescentOptimizer(1.0)
    if pipelined:
        stages = [lambda: layer(X)[0], lambda outputs: tf.reduce_sum(outputs) / 4]
        op = Program(ipu, stages, 4, optimizer_function=descent(ipu, 1.0), outfeed_mask=[True]).op
    else:
        op = compiled(ipu, lambda: ipu.loops.repeat(1, lambda: optimizer.minimize(tf.reduce_sum(layer(X)[0]))))
    session = started()
    kernel, biases = session.run(layer.variables)
    session.run(op)
    nudge = 1e-6 * RANDOM.randn(*kernel.shape)
    change = (lstm(kernel + nudge, biases)[0].sum() - lstm(kernel - nudge, biases)[0].sum()) / 2
    assert_allclose(np.sum((kernel - session.run(layer.variables[0])) * nudge), change, rtol=1e-5)
