"""Each optimizer's update against its formula. The gradient handed over is what a pipeline would have accumulated."""

import numpy as np
import pytest

from bert.optimizer import training
from pipestages.tfcompat import tf
from tests.bert.helpers import assert_close, load, random_weights, tiny

SHAPES = {"self/kernel/qkv_weight": (2, 6), "dense/bias": (3,), "LayerNorm/gamma": (3,), "LayerNorm/beta": (3,)}
WEIGHTS, GRADIENTS = random_weights(SHAPES, 1), random_weights(SHAPES, 2)
RATE, DECAY, COUNT, SCALE = 0.1, 0.5, 4, 8


def one_step(**settings):
    """The weights after a step in which every micro-batch of every replica has the gradient GRADIENTS."""
    shared = {"gradient_accumulation_count": COUNT, "loss_scaling": SCALE, "weight_decay_rate": DECAY, "epsilon": 0.01}
    config = tiny(**shared, **settings).config
    with tf.Graph().as_default(), tf.Session() as session:
        variables = {name: tf.get_variable(name, shape, use_resource=True) for name, shape in SHAPES.items()}
        loss = sum(tf.reduce_sum(variables[name] * GRADIENTS[name]) for name in SHAPES)
        output = training(config).optimizer_function(["loss", "learning_rate"])(loss, tf.constant(RATE))
        update = output.opt.apply_gradients([(g * COUNT, v) for g, v in output.opt.compute_gradients(output.loss)])
        session.run(tf.global_variables_initializer())
        load(session, WEIGHTS)
        session.run(update)
        return session.run(variables)


def clipped(limit, factor=1):
    norm = factor * np.sqrt(sum(np.sum(gradient**2) for gradient in GRADIENTS.values()))
    assert norm > limit
    return {name: factor * gradient * limit / norm for name, gradient in GRADIENTS.items()}


def decay_of(name, *excluded):
    return 0 if any(part in name for part in excluded) else DECAY * WEIGHTS[name]


@pytest.mark.parametrize("optimizer", ["sgd", "momentum"])
@pytest.mark.parametrize("reduction_type, factor", [("mean", 1), ("sum", COUNT * 3)])
def test_reduction_covers_micro_batches_and_replicas_and_the_scale_cancels(optimizer, reduction_type, factor):
    expected = {name: WEIGHTS[name] - RATE * factor * GRADIENTS[name] for name in SHAPES}
    assert_close(one_step(optimizer=optimizer, reduction_type=reduction_type, replicas=3), expected)


def test_standard_adamw_is_the_textbooks():
    expected = {
        name: WEIGHTS[name] - RATE * (g / (abs(g) + 0.01) + decay_of(name, "bias", "LayerNorm"))
        for name, g in clipped(1).items()
    }
    assert_close(one_step(replicas=2), expected)


@pytest.mark.parametrize("debias", [False, True])
def test_graphcores_adamw_clips_to_the_replica_count_and_debiases_from_step_two(debias):
    rate = RATE * (np.sqrt(1 - 0.999**2) / (1 - 0.9**2) if debias else 1)
    expected = {
        name: WEIGHTS[name] - rate * (0.1 * g / (np.sqrt(0.001) * abs(g) + 0.01) + decay_of(name, "bias", "LayerNorm"))
        for name, g in clipped(2, COUNT * 2).items()
    }
    settings = {"conventions": "graphcore", "replicas": 2, "reduction_type": "sum", "use_debiasing": debias}
    assert_close(one_step(optimizer="mpadamw", **settings), expected)


@pytest.mark.parametrize("groupbert, use_nvlamb", [(False, False), (True, True)])
def test_graphcores_lamb(groupbert, use_nvlamb):
    expected = {}
    for name, g in (clipped(1) if use_nvlamb else GRADIENTS).items():
        update = g / (abs(g) + 0.01) + decay_of(name, "bias", "beta", *["gamma"] * groupbert)
        if "qkv" in name:
            thirds = zip(np.split(WEIGHTS[name], 3, axis=1), np.split(update, 3, axis=1))
            update = np.hstack([u * np.linalg.norm(w) / np.linalg.norm(u) for w, u in thirds])
        expected[name] = WEIGHTS[name] - RATE * update
    settings = {"conventions": "graphcore", "use_debiasing": True, "groupbert": groupbert, "use_nvlamb": use_nvlamb}
    assert_close(one_step(optimizer="lamb", **settings), expected)
