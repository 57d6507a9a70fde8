"""Programs that once went wrong, each with its cause."""

import threading

import numpy as np
import pytest

import pipestages as ps
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import tf
from tests.engine import harness
from tests.engine.harness import counting, run_once, same, scalar, sgd, started, variable_values


@pytest.mark.parametrize("optimizer", [tf.train.AdamOptimizer, lambda rate: tf.train.MomentumOptimizer(rate, 0.5)])
def test_an_old_style_variable_with_slots_and_a_constraint(optimizer):
    """Its slots must be old-style too, and the constraint must see the updated value."""

    def variable():
        return tf.get_variable("w", [], None, tf.ones_initializer(), use_resource=False, constraint=tf.nn.relu)

    w = variable()
    function = lambda loss: ps.OptimizerFunctionOutput(optimizer(0.1), loss)  # noqa: E731
    _, variables = run_once([lambda: w * w, same], 1, repeat_count=3, optimizer_function=function)
    with tf.Graph().as_default():
        step = optimizer(0.1).minimize(tf.square(variable()))
        with started() as session:
            for _ in range(3):
                session.run(step)
            assert variables == pytest.approx(variable_values(session))


@pytest.mark.parametrize(
    "outer",
    [lambda w: tf.placeholder_with_default(w * 1, []), lambda w: tf.check_numerics(w, "w")],
    ids=["default", "check"],
)
def test_an_outer_tensor_that_cannot_follow_its_variable_is_refused(outer):
    value = outer(scalar())
    with pytest.raises(ValueError, match="cannot follow w"):
        run_once([lambda: value * scalar()], 1, repeat_count=2, optimizer_function=sgd())


def test_feeding_an_outer_tensor_that_the_pipeline_recomputes_is_refused():
    doubled = 2 * scalar()
    with pytest.raises(ValueError, match="may not be fed"):
        run_once([lambda: doubled + 1], 1, feed={doubled: 7})


def test_differentiating_an_outer_version_1_loop_is_refused():
    if tf.control_flow_v2_enabled():
        pytest.skip("version 2 loops are single ops, which the engine copies")
    squares = tf.map_fn(tf.square, tf.stack([scalar()]))
    with pytest.raises(ValueError, match="depends on w through a version 1"):
        run_once([lambda: tf.reduce_sum(squares)], 1, optimizer_function=sgd())


def test_loading_a_trained_weight_inside_a_stage_is_refused():
    def stage():
        scalar().assign(3.0)
        return scalar() * 2

    with pytest.raises(ValueError, match="would reset the trained variable w"):
        run_once([stage], 1, optimizer_function=sgd())


def test_ops_with_one_seed_draw_alike_and_the_outfeed_sees_the_stages_own_draw():
    def stage():
        first, second, third = (tf.random.shuffle(tf.range(20), seed=seed) for seed in (1000, 1000, 1001))
        return first, first + 0, second, third

    first, used, second, third = (values.tolist() for values in run_once([stage], 2)[0])
    assert first == used == second != third and first[0] != first[1]


def test_a_large_loss_weight_does_not_overflow_half_precision():
    function = sgd(0.125, loss_weight=4096)
    stages = [lambda: scalar(dtype=tf.float16, value=0) * 20]
    assert run_once(stages, 2, optimizer_function=function, reduction_method="mean")[1]["w"] == -2.5


def test_replicas_that_agree_on_infinity_keep_it():
    def stage(x):
        lowest = scalar("lowest", np.inf, trainable=False)
        return lowest.assign(lowest + x)

    assert run_once([stage], 1, counting(), replicas=2)[1]["lowest"] == np.inf


def test_a_check_in_the_optimizer_fails_before_any_write():
    class Checking(OptimizerWrapper):
        def apply_gradients(self, pairs):
            slowly = lambda g: g + 0 * tf.reduce_sum(tf.tanh(tf.fill([300000], g)))  # noqa: E731
            return self.opt.apply_gradients([pairs[0], (tf.check_numerics(slowly(pairs[1][0]), "bad"), pairs[1][1])])

    stages = [lambda: scalar("good") + 0, lambda x: x + scalar("bad") * np.inf]
    op = ps.pipeline(stages, 1, optimizer_function=sgd(wrap=Checking), outfeed_mask=[True])
    with started() as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
            session.run(op)
        assert variable_values(session) == {"good": 1, "bad": 1}


def test_xla_does_not_hide_an_integer_division_by_zero():
    with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
        run_once([lambda x: 7 // tf.cast(x, tf.int32) + 1], 1, counting(), jit=True)


def test_an_error_in_what_runs_once_per_step_names_its_stage():
    with pytest.raises(tf.errors.InvalidArgumentError, match="stage_1"):
        run_once([same, lambda index: tf.gather([1.0], tf.cast(scalar(), tf.int32) + index)], 1, inputs=3)


def test_polling_the_newest_entry_does_not_stop_the_pipeline():
    """The reader used to take the entry that the writer had counted and was about to drop."""
    infeed, outfeed = counting(), ps.OutfeedQueue("LAST")
    op, newest = (
        ps.pipeline([same], 1, repeat_count=1000, infeed_queue=infeed, outfeed_queue=outfeed),
        outfeed.dequeue(),
    )
    with started(infeed) as session:
        thread = threading.Thread(
            target=session.run, args=[op], kwargs={"options": tf.RunOptions(timeout_in_ms=240000)}
        )
        thread.start()
        seen = [-1]
        for is_running in iter(thread.is_alive, None):
            try:
                seen += session.run(newest)
            except tf.errors.FailedPreconditionError:
                if not is_running:
                    break
    assert seen == sorted(set(seen)) and seen[-1] == 999


def test_optimizer_stage_with_a_conditional_in_a_stage():
    """What the conditional keeps for its gradient is a variant, which cannot be stacked."""
    w = scalar()
    stages = [lambda x: tf.cond(x > 0, lambda: w * x, lambda: w * 10), same]
    _, variables = run_once(stages, 3, counting(), optimizer_stage=tf.train.GradientDescentOptimizer(1.0).minimize)
    assert variables["w"] == 1 - 10 - 1 - 2


@pytest.mark.parametrize("shape", [[None, 2, 1, 2, 1], [None, None, None, None, 1]])
def test_an_outfeed_of_high_rank_and_unknown_size(shape):
    values = np.arange(8.0).reshape(2, 2, 1, 2, 1)
    fed = tf.placeholder(tf.float64, shape)
    (result,), _ = run_once([same], 3, feed={fed: values}, inputs=[fed], replicas=2)
    np.testing.assert_array_equal(result, np.broadcast_to(values, (3, 2) + values.shape))


def test_the_gradient_of_a_python_function_needs_one_micro_batch_at_a_time():
    stages = [lambda x: tf.reshape(tf.py_function(lambda w, x: w * x, [scalar(), x], tf.float32), []), same]
    with pytest.raises(ValueError, match="remembers only its latest call"):
        run_once(stages, 3, counting(), optimizer_function=sgd())


@pytest.mark.parametrize(
    "stage, options, phrase",
    [
        (lambda: (1.0, None), {}, "there is a None"),
        (same, {"inputs": {"a": 1.0}}, "Each of `inputs`"),
        (lambda: True, {"accumulate_outfeed": True}, "can only sum numbers"),
    ],
)
def test_values_that_are_no_tensors_are_named(stage, options, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        run_once([stage], 1, **options)


@pytest.mark.parametrize("shape", [[1, 1, 3, 4], [3, 4]])
def test_a_bias_gets_its_own_gradient_when_a_convolutions_arrives_with_it(shape):
    """oneDNN fuses a bias's gradient with a filter's that reads the same op, even if it reads another output."""

    def first(x, ids, y):
        return harness.dense("first", x)

    def second(x):
        x = tf.nn.conv2d(x[None, None], harness.weight("filter", [1, 1, 4, 4]), [1, 1, 1, 1], "SAME")
        return tf.reduce_mean(tf.square(tf.nn.bias_add(tf.reshape(tf.tanh(x), shape), harness.weight("bias", [4]))))

    case = harness.Case(lambda: [first, second], options={"pipeline_schedule": "ZeroBubble"})
    harness.assert_same(harness.run_pipelined(case), harness.run_plain(case))
