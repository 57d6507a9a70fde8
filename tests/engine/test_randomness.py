"""A draw depends on the seed, the step, the micro-batch, the replica and the op, and on nothing else."""

import functools

import numpy as np
import pytest

import pipestages as ps
from pipestages.tfcompat import IS_TF1, tf
from tests.engine import models
from tests.engine.harness import Case, assert_same, dense, run_once, run_pipelined, same, sgd, started, weight


def draws():
    uniform = lambda: tf.random.uniform([])  # noqa: E731
    in_loop = tf.while_loop(
        lambda i, _: i < 2, lambda i, a: [i + 1, a.write(i, uniform())], [0, tf.TensorArray(tf.float32, 2)]
    )
    values = [
        uniform(),
        uniform(),
        tf.random.normal([]),
        tf.random.truncated_normal([], seed=3),
        tf.random.uniform([], 0, 1 << 24, tf.int32),
        tf.random.categorical(tf.zeros([1, 100000]), 1)[0, 0] + (1 << 24),
        tf.random.shuffle(tf.range(100000, 200000))[0] * 256,
        tf.cond(uniform() < 2, uniform, lambda: 0.0),
        *tf.unstack(in_loop[1].stack(), 2),
    ]
    return tf.stack([tf.cast(value, tf.float64) for value in values])


def drawn(seed=1, steps=2, first_step=0, stages=(draws, same), **options):
    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        outfeed = ps.OutfeedQueue()
        op = ps.pipeline(stages, 2, repeat_count=steps, outfeed_queue=outfeed, **options)
        with started() as session:
            if first_step:
                session.set_step(first_step)
            session.run(op)
            return session.run(outfeed.dequeue())[0]


def test_draws_all_differ_and_do_not_depend_on_the_layout():
    values = drawn(replicas=2)
    assert len(np.unique(values)) == values.size == 4 * 2 * 10
    np.testing.assert_array_equal(
        drawn(replicas=2, stages=[same, draws], devices=[f"/CPU:{n}" for n in range(4)]), values
    )
    np.testing.assert_array_equal(drawn(jit=True), values[:, 0])
    np.testing.assert_array_equal(drawn(steps=1, first_step=1), values[2:, 0])
    assert not np.intersect1d(drawn(seed=2), values).size


def test_without_a_seed_every_graph_draws_afresh():
    stages = [lambda: tf.random.uniform([4], dtype=tf.float64)]
    assert not np.intersect1d(drawn(None, stages=stages), drawn(None, stages=stages)).size


def with_dropout():
    def middle(h):
        h = tf.nn.dropout(dense("middle", h), rate=0.5)
        return tf.cond(tf.size(h) > 0, lambda: tf.nn.dropout(h, rate=0.2) * h, lambda: h)

    return models.around(middle)


def test_dropout_gives_the_same_weights_under_any_cut_schedule_and_recomputation():
    def uncut():
        first, middle, last = with_dropout()
        return [lambda **element: last(*middle(*first(**element)))]

    expected = run_pipelined(Case(uncut))
    for options in [{"pipeline_schedule": "GPipe"}, {"recompute": True}, {"recompute": True, "jit": True}]:
        assert_same(run_pipelined(Case(with_dropout, options=options)), expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_backward_pass_sees_the_forward_passs_mask(recompute):
    stages = [
        lambda: tf.nn.dropout(weight("w", [64]) * 0 + weight("v", [64]), rate=0.5),
        lambda h: (h, tf.reduce_sum(h)),
    ]
    (outputs, _), variables = run_once(stages, 4, optimizer_function=sgd(), recompute=recompute)
    with started() as session:
        np.testing.assert_allclose(
            session.run(weight("v", [64])) - variables["v"], 2.0 * (outputs != 0).sum(0), atol=1e-5
        )


def test_initial_weights_do_not_depend_on_the_cuts():
    def initial(stages):
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            return run_once(stages, 1, inputs=1.0, optimizer_function=sgd(0.0))[1]

    first, second = (lambda x: x * tf.get_variable("a", [])), (lambda x: x * tf.get_variable("b", []))
    assert initial([first, second]) == initial([lambda x: second(first(x))])


@pytest.mark.skipif(not hasattr(tf.raw_ops, "StatelessRandomGammaV2"), reason="these have no stateless forms yet")
def test_gamma_and_poisson_draws_continue_after_a_restart():
    stages = [lambda: tf.stack([tf.random.gamma([500], [2.0, 50.0]), tf.random.poisson([2.0, 50.0], [500])]), same]
    values = drawn(stages=stages)
    np.testing.assert_allclose([values.mean((0, 2)), values.var((0, 2))], np.broadcast_to([2, 50], (2, 2, 2)), rtol=0.2)
    assert len(np.unique(values[:, 0, 0])) == 8
    np.testing.assert_array_equal(drawn(stages=stages, steps=1, first_step=1), values[2:])


def test_an_op_that_cannot_be_seeded_is_reported(caplog):
    run_once(
        [lambda: tf.raw_ops.ParameterizedTruncatedNormal(shape=[1], means=0.0, stdevs=1.0, minvals=0.0, maxvals=1.0)], 1
    )
    assert "ParameterizedTruncatedNormal in stage 0" in caplog.text


@pytest.mark.skipif(IS_TF1, reason="both are of TensorFlow 2")
@pytest.mark.parametrize("keeper", ["Keras", "Generator"])
def test_replicas_do_not_draw_alike_from_a_seed_in_a_variable(keeper):
    def draws(**options):
        with tf.Graph().as_default():
            if keeper == "Keras":
                dropout = pytest.importorskip("keras").layers.Dropout(0.5, seed=1)
                draw = functools.partial(dropout, tf.ones([64]), training=True)
            else:
                draw = functools.partial(tf.random.experimental.Generator.from_seed(1).normal, [64])
            return run_once([lambda: draw()], 2, device_mapping=[0], **options)[0][0]

    folded, apart = draws(replicas=2), draws(replicas=2, devices=["/cpu:0", "/cpu:1"])
    assert len(np.unique(folded.reshape(4, 64), axis=0)) == 4
    np.testing.assert_array_equal(folded, apart)
    np.testing.assert_array_equal(folded[:, 0], draws())
