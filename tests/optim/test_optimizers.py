"""Each optimizer against its formula in NumPy."""

import numpy as np
import pytest
from numpy.linalg import norm

from pipestages import optim
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.optim.helpers import assert_close, draw, state, train

WEIGHTS = dict(draw(0), **{"norm/gamma": np.zeros(2, np.float32)})
GRADIENTS = [draw(seed) for seed in (1, 2, 3)]
RATE, DECAY, EPSILON, BETA1, BETA2 = 0.1, 0.2, 0.01, 0.8, 0.95
SETTINGS = {"beta1": BETA1, "beta2": BETA2, "epsilon": EPSILON, "weight_decay": DECAY, "no_decay": ["bias"]}


def with_moments(change):
    result = {}
    for name, w in WEIGHTS.items():
        w, m, v = w.astype(np.float64), 0, 0
        for t, gradients in enumerate(GRADIENTS, 1):
            m = BETA1 * m + (1 - BETA1) * gradients[name]
            v = BETA2 * v + (1 - BETA2) * gradients[name] ** 2
            w = w - RATE * change(name, w, m, v, t, 0 if "bias" in name else DECAY)
        result[name] = w
    return result


def debiased(name, w, m, v, t, decay):
    return m / (1 - BETA1**t) / (np.sqrt(v / (1 - BETA2**t)) + EPSILON) + decay * w


def biased(name, w, m, v, t, decay):
    return m / (np.sqrt(v) + EPSILON) + decay * w


def graphcore(name, w, m, v, t, decay):
    return np.sqrt(1 - BETA2 ** (t + 1)) / (1 - BETA1 ** (t + 1)) * biased(name, w, m, v, t, decay)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "formula, settings",
    [(debiased, {}), (biased, {"debias": False}), (graphcore, {"first_step": 2, "debias_decay": True})],
)
def test_adamw(formula, settings, fused):
    found = train(lambda: optim.AdamW(RATE, fused=fused, **SETTINGS, **settings), WEIGHTS, GRADIENTS)
    assert_close(found, with_moments(formula))
    slots = {name + slot for name in WEIGHTS for slot in ("", "/adam_m", "/adam_v")}
    assert set(found) == slots | {"adam_step_counter"} and found["adam_step_counter"] == 3


@pytest.mark.parametrize("fused", [True, False])
def test_the_fused_switch_picks_the_kernel(fused):
    with tf.Graph().as_default() as graph:
        optim.AdamW(RATE, fused=fused).minimize(tf.square(tf.Variable(1.0, use_resource=True)))
    assert any(op.type == "ResourceApplyAdam" for op in graph.get_operations()) == fused


@pytest.mark.parametrize("dtype, resource, tolerance", [(np.float16, True, 4e-3), (np.float64, False, 2e-6)])
def test_adamw_on_other_variables(dtype, resource, tolerance):
    found = train(lambda: optim.AdamW(RATE, **SETTINGS), WEIGHTS, GRADIENTS, dtype, resource)
    assert_close(found, with_moments(debiased), tolerance)
    assert found["dense/bias/adam_v"].dtype == np.promote_types(dtype, np.float32)


@pytest.mark.parametrize("direction", [debiased, biased])
@pytest.mark.parametrize("blocks", [1, 3])
def test_lamb(direction, blocks):
    def change(name, w, *rest):
        update = direction(name, w, *rest)
        if "bias" in name:
            return update
        count = blocks if "kernel" in name else 1
        parts = zip(np.split(w, count, -1), np.split(update, count, -1))
        return np.concatenate([u * (norm(part) / norm(u) if norm(part) else 1) for part, u in parts], -1)

    settings = dict(SETTINGS, no_adaptation="bias", debias=direction is debiased, blocks={"kernel": blocks})
    found = train(lambda: optim.LAMB(RATE, **settings), WEIGHTS, GRADIENTS)
    assert_close(found, with_moments(change))
    assert {"dense/bias/lamb_m", "dense/bias/lamb_v", "lamb_step_counter"} <= set(found)


def test_lamb_refuses_blocks_that_do_not_divide():
    with pytest.raises(UserError, match=r"dense/kernel.*\[3, 6\].*4 blocks"):
        train(lambda: optim.LAMB(RATE, blocks={"kernel": 4}), WEIGHTS, [])


def test_lars():
    expected = {}
    for name, w in WEIGHTS.items():
        velocity = 0
        for g in (gradients[name] for gradients in GRADIENTS):
            decay = 0 if "bias" in name else DECAY
            ratio = 0.5 * norm(w) / (norm(g) + decay * norm(w) + EPSILON) if decay and norm(w) else 1
            velocity = 0.7 * velocity + RATE * ratio * (g + decay * w)
            w = w - velocity
        expected[name] = w
    assert_close(train(lambda: optim.LARS(RATE, 0.7, DECAY, 0.5, EPSILON, ["bias"]), WEIGHTS, GRADIENTS), expected)


def test_coupled_weight_decay():
    found = train(
        lambda: optim.WeightDecay(tf.train.GradientDescentOptimizer(RATE), DECAY, "bias"), WEIGHTS, GRADIENTS[:1]
    )
    assert_close(found, {n: w - RATE * (GRADIENTS[0][n] + ("bias" not in n) * DECAY * w) for n, w in WEIGHTS.items()})


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_uses_the_joint_norm_of_the_unscaled_gradients(fused, max_norm):
    def make():
        clipped = optim.ClipByGlobalNorm(tf.train.GradientDescentOptimizer(RATE), max_norm, fused)
        return optim.LossScaleOptimizer(clipped, 1024, gradient_scale=0.25)

    gradients = {name: 0.25 * gradient for name, gradient in GRADIENTS[0].items()}
    shrink = min(1, max_norm / norm([norm(gradient) for gradient in gradients.values()]))
    assert_close(train(make, WEIGHTS, GRADIENTS[:1]), {n: w - RATE * shrink * gradients[n] for n, w in WEIGHTS.items()})


@pytest.mark.parametrize("fused, passes", [(True, 2), (False, 4)])
def test_fused_clipping_halves_the_passes_over_a_gradient(fused, passes):
    with tf.Graph().as_default() as graph:
        clipped = optim.ClipByGlobalNorm(tf.train.GradientDescentOptimizer(RATE), 1, fused)
        optim.LossScaleOptimizer(clipped, 8).apply_gradients([(tf.ones([7]), tf.Variable(np.ones(7, np.float32)))])
    arithmetic = [op for op in graph.get_operations() if op.type in ("L2Loss", "Mul")]
    assert sum(op.inputs[0].shape.as_list() == [7] for op in arithmetic) == passes


def test_repeated_sparse_rows_are_added_before_the_norm_and_none_passes():
    with tf.Graph().as_default():
        table, unused = tf.Variable(np.zeros((3, 1), np.float32), name="table"), tf.Variable(5.0, name="unused")
        optimizer = optim.ClipByGlobalNorm(tf.train.GradientDescentOptimizer(1.0), 1.0)
        update = optimizer.minimize(tf.reduce_sum(tf.gather(table, [0, 0, 0, 2, 2, 2, 2])), var_list=[table, unused])
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(update)
            assert_close(state(session), {"table": [[-0.6], [0], [-0.8]], "unused": 5})


@pytest.mark.parametrize("settings", [{"beta1": 1}, {"epsilon": 0}, {"weight_decay": "much"}, {"first_step": 0}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        optim.AdamW(RATE, **settings)
