import numpy as np
import pytest

from pipestages import optim
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.optim.helpers import assert_close, draw, state, train

WEIGHTS, GOOD = draw(0), [draw(seed) for seed in (1, 2, 3)]
BAD = dict(GOOD[0], **{"norm/gamma": np.array([1, np.inf], np.float32)})
OPTIMIZERS = [
    lambda: tf.train.GradientDescentOptimizer(0.1),
    lambda: tf.train.AdamOptimizer(0.1),
    lambda: optim.ClipByGlobalNorm(optim.AdamW(0.1, weight_decay=0.1), 1),
]


def scaled(make, scale, **settings):
    return lambda: optim.LossScaleOptimizer(make(), scale, **settings)


@pytest.mark.parametrize("scale", [128, "128", optim.ScaleByStep({"0": 4, "2": 64}), optim.DynamicScale(8, 2)])
def test_every_kind_of_scale_cancels_exactly(scale):
    plain = train(OPTIMIZERS[0], WEIGHTS, GOOD)
    assert_close(train(scaled(OPTIMIZERS[0], scale), WEIGHTS, GOOD), plain, tolerance=0)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_skipped_step_leaves_weights_and_optimizer_state_under_their_usual_names(make):
    found = train(scaled(make, optim.DynamicScale(8)), WEIGHTS, [GOOD[0], BAD, GOOD[1]])
    assert_close(found, train(make, WEIGHTS, GOOD[:2]))
    assert [found["loss_scale/" + name] for name in ("scale", "skipped_steps", "good_steps")] == [4, 1, 1]


@pytest.mark.parametrize(
    "scale, overflows, expected",
    [
        (optim.ScaleByStep({0: 2, 3: 8, 1: 4}), "....", [2, 4, 4, 8]),
        (optim.DynamicScale(4, 2, minimum=2, maximum=8), "....xxx.x...", [4, 4, 8, 8, 8, 4, 2, 2, 2, 2, 2, 4]),
    ],
)
def test_the_scale_of_each_step(scale, overflows, expected):
    with tf.Graph().as_default():
        weight, extra = tf.Variable(1.0, use_resource=True), tf.placeholder(tf.float32, [])
        optimizer = optim.LossScaleOptimizer(tf.train.GradientDescentOptimizer(0.1), scale)
        pairs = optimizer.compute_gradients(weight + extra)
        update = optimizer.apply_gradients(pairs)
        assert set(optim.loss_scale_state()) in ({"step"}, {"scale", "good_steps", "skipped_steps"})
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            seen = []
            for mark in overflows:
                seen.append(session.run(pairs[0][0], {extra: 0}))
                session.run(update, {extra: np.inf if mark == "x" else 0})
    assert seen == expected


@pytest.mark.parametrize("scale", [1, optim.ScaleByStep({0: 2})])
@pytest.mark.parametrize("offset, root", [(np.inf, 1), (0, 0)], ids=["loss", "gradient"])
def test_otherwise_a_non_finite_step_stops_before_anything_changes(scale, offset, root):
    with tf.Graph().as_default():
        sound = tf.Variable(1.0, name="sound", use_resource=True)
        weight = tf.Variable(float(root), name="weight", use_resource=True)
        optimizer = optim.LossScaleOptimizer(tf.train.AdamOptimizer(0.1), scale)
        update = optimizer.minimize(sound + tf.sqrt(weight) + offset, tf.train.get_or_create_global_step())
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            before = state(session)
            with pytest.raises(tf.errors.InvalidArgumentError, match=optim.NON_FINITE):
                session.run(update)
            assert state(session) == before


def test_half_precision_gradients_are_unscaled_in_float32():
    with tf.Graph().as_default():
        weight = tf.Variable(np.float16(1), name="w", use_resource=True)
        optimizer = optim.LossScaleOptimizer(optim.AdamW(0.1, beta1=0), 2**15)
        update = optimizer.apply_gradients([(tf.constant(2**-14, tf.float16), weight)])
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(update)
            assert state(session)["w/adam_m"] == 2**-29


@pytest.mark.parametrize("make", OPTIMIZERS[1:] + [lambda: optim.WeightDecay(optim.LARS(0.1), 0.1)])
def test_cancelling_through_the_rate_is_refused_where_it_would_not_cancel(make):
    with pytest.raises(UserError, match="lr_scale is 128.*does not cancel"):
        optim.LossScaleOptimizer(make(), 128, lr_scale=128)


@pytest.mark.parametrize(
    "make, message",
    [
        (scaled(OPTIMIZERS[0], 0), "loss_scaling must be a number above 0"),
        (lambda: optim.ScaleByStep({5: 2}), "from step 0"),
        (lambda: optim.ScaleByStep({0: 2, "0": 4}), "twice"),
        (lambda: optim.DynamicScale(initial=0.5), "0.5, is not from 1.0"),
    ],
)
def test_bad_scales(make, message):
    with pytest.raises(UserError, match=message):
        make()
