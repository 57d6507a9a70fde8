"""Reductions, accumulators, and what the optimizer sees."""

import numpy as np
import pytest

import pipestages as ps
from pipestages import optim
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import control_flow_version, tf
from tests.engine import models
from tests.engine.harness import (
    Case,
    assert_same,
    counting,
    examples,
    run_once,
    run_pipelined,
    run_plain,
    same,
    scalar,
    sgd,
    started,
    weight,
)
from tests.engine.models import frozen_weights


class Hooked(OptimizerWrapper):
    def __init__(self, opt, each=None, total=None):
        super().__init__(opt)
        self.each, self.total = each or (lambda g: g), total or (lambda g: g)

    def compute_gradients(self, loss, **kwargs):
        return [(self.each(g), v) for g, v in self.opt.compute_gradients(loss, **kwargs)]

    def apply_gradients(self, pairs, **kwargs):
        return self.opt.apply_gradients([(self.total(g), v) for g, v in pairs], **kwargs)


@pytest.mark.parametrize("method, expected", [("SUM", -1), ("Mean", 1.25), (ps.ReductionMethod.RUNNING_MEAN, 1.25)])
def test_the_reduction_is_applied_once(method, expected):
    stages = [lambda: scalar(value=2) * 1.5, lambda x: x + 1]
    _, variables = run_once(stages, 4, optimizer_function=sgd(0.5), reduction_method=method)
    assert variables["w"] == pytest.approx(expected)


def test_compute_gradients_acts_on_each_micro_batch_and_apply_gradients_on_the_sum():
    wrap = lambda opt: Hooked(opt, lambda g: tf.minimum(g, 2.0), lambda g: g + 10)  # noqa: E731
    _, variables = run_once([lambda x: scalar() * x, same], 5, counting(), optimizer_function=sgd(wrap=wrap))
    assert variables["w"] == 1 - (0 + 1 + 2 + 2 + 2 + 10)


@pytest.mark.parametrize("schedule", ["Interleaved", "0F0 0F1 0B0 0B1 0W0 0W1\n1F0 1B0 1F1 1B1 1W0 1W1"])
def test_clipping_each_micro_batch_by_the_norm_over_all_stages(schedule):
    class Clipped(OptimizerWrapper):
        def compute_gradients(self, loss):
            gradients, variables = zip(*self.opt.compute_gradients(loss))
            return zip(tf.clip_by_global_norm(gradients, 1.0)[0], variables)

    schedule = ps.schedule.Schedule.parse(schedule) if " " in schedule else schedule
    stages = [lambda x: (3 * (x + 1) * scalar("a"), x), lambda h, x: h + 4 * (x + 1) * scalar("b")]
    _, variables = run_once(stages, 2, counting(), optimizer_function=sgd(wrap=Clipped), pipeline_schedule=schedule)
    assert variables == pytest.approx({"a": 1 - 2 * 0.6, "b": 1 - 2 * 0.8})


@pytest.mark.parametrize(
    "dtype, method, seen_dtype, value",
    [
        (np.float32, "mean", tf.float32, 65504),
        (lambda variable: tf.float32, "sum", tf.float32, 8 * 65504),
        (None, "sum", tf.float16, np.inf),
    ],
)
def test_apply_gradients_gets_the_accumulators_dtype(dtype, method, seen_dtype, value):
    seen = ps.OutfeedQueue()

    def total(gradient):
        assert gradient.dtype == seen_dtype and gradient.shape.is_fully_defined()
        seen.enqueue(gradient)
        return tf.cast(gradient, tf.float16)

    op = ps.pipeline(
        [lambda: scalar(dtype=tf.float16) * 65504, same],
        8,
        optimizer_function=sgd(wrap=lambda opt: Hooked(opt, total=total)),
        outfeed_mask=[True],
        reduction_method=method,
        gradient_accumulation_dtype=dtype,
    )
    with started() as session:
        session.run(op)
        assert session.run(seen.dequeue()).tolist() == [value]


@pytest.mark.parametrize("method", ["mean", "running_mean"])
def test_a_half_precision_mean_does_not_overflow(method):
    stages = [lambda: scalar(dtype=tf.float16, value=0) * 32000, same]
    _, variables = run_once(stages, 8, optimizer_function=sgd(), reduction_method=method)
    assert variables["w"] == pytest.approx(-32000, rel=2e-3)


def test_decay_leaves_a_weight_alone_that_cannot_reach_the_loss():
    def first(x):
        scalar("never_read")
        return x * scalar("trained") * tf.stop_gradient(scalar("frozen")), x * scalar("unused")

    def decaying(loss):
        return ps.OptimizerFunctionOutput(optim.AdamW(0.1, weight_decay=0.5), loss)

    _, variables = run_once([first, lambda x, _: x], 2, counting(), optimizer_function=decaying)
    assert [variables[name] for name in ("never_read", "frozen", "unused")] == [1, 1, 1]
    assert variables["trained"] < 1
    assert {name.split("/")[0] for name in variables if "/" in name} <= {"trained", "AdamW"}


def test_a_weight_that_is_frozen_inside_version_1_control_flow_gets_none():
    case = Case(frozen_weights, optimizer="adam")
    with control_flow_version(1):
        result, expected = run_pipelined(case), run_plain(case)
    assert "in_a_loop/Adam" in expected[0] and "frozen_in_a_loop/Adam" not in expected[0]
    assert_same(result, expected)


def test_a_loss_that_no_weight_reaches_is_refused_as_in_a_plain_graph():
    with pytest.raises(ValueError, match="No gradients provided"):
        run_once([lambda x: (x, x * scalar()), lambda x, _: x], 2, counting(), optimizer_function=sgd())


def test_the_global_step_and_the_rate_advance_once_per_step():
    step = tf.train.get_or_create_global_step()  # an old-style variable on TensorFlow 1
    rate = tf.cast(step, tf.float32) + 1
    function = sgd(rate, apply_gradients_kwargs={"global_step": step})
    _, variables = run_once([lambda: scalar(value=0) + 0, same], 4, repeat_count=3, optimizer_function=function)
    assert variables == {"global_step": 3, "w": -4 * (1 + 2 + 3)}


def test_old_style_variables_train():
    w = tf.Variable(1.0, name="w", use_resource=False)
    losses, variables = run_once([lambda: w * w, same], 2, repeat_count=2, optimizer_function=sgd(0.125))
    assert (losses[0].tolist(), variables["w"]) == ([1, 1, 0.25, 0.25], 0.25)


def test_inputs_are_snapshots_for_the_whole_run():
    w = scalar()
    seen, variables = run_once(
        [lambda first: (first, w + 0), same], 1, repeat_count=3, inputs=w, optimizer_function=sgd()
    )
    assert ([values.tolist() for values in seen], variables["w"]) == ([[1, 1, 1], [1, 0, -1]], -2)


def test_the_update_reads_the_last_micro_batchs_forward_values():
    function = lambda rate, loss: sgd(rate)(loss)  # noqa: E731
    _, variables = run_once(
        [lambda x: (x, scalar(value=0) + 0), same], 3, counting(), repeat_count=2, optimizer_function=function
    )
    assert variables["w"] == -3 * 2 - 3 * 5


def test_the_extra_members_reach_the_optimizer():
    def function(loss):
        members = {
            "compute_gradients_args": ([scalar("a")],),
            "compute_gradients_kwargs": {"grad_loss": tf.constant(2.0)},
        }
        return sgd(apply_gradients_args=(tf.train.get_or_create_global_step(),), **members)(loss)

    _, variables = run_once([lambda: scalar("a") + 0, lambda x: x + scalar("b")], 3, optimizer_function=function)
    assert variables == {"a": -5, "b": 1, "global_step": 1}


@pytest.mark.parametrize("method, expected", [("sum", 1 - 14), ("mean", 1 - 14 / 6)])
def test_a_micro_batch_of_weight_zero_counts_for_nothing_even_if_its_loss_is_nan(method, expected):
    function = lambda x, loss: sgd(loss_weight=x)(loss)  # noqa: E731
    stages = [lambda x: (x, scalar() * x * x), lambda x, total: (x, total / x)]
    _, variables = run_once(stages, 4, counting(), optimizer_function=function, reduction_method=method)
    assert variables["w"] == pytest.approx(expected)


def test_a_tied_embeddings_lookups_never_make_a_dense_table(graph):
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(examples(4)))
    ps.pipeline(models.tied_embedding(), 4, infeed_queue=infeed, optimizer_function=sgd(), outfeed_mask=[True])
    lowered = [op.type for op in graph.get_operations() if op.name.startswith("pipeline/")]
    assert "UnsortedSegmentSum" not in lowered
    assert lowered.count("ResourceScatterNdAdd") == 2


def test_optimizer_stage_updates_after_every_micro_batch():
    def optimizer_stage(loss):
        return loss * 10, tf.train.GradientDescentOptimizer(0.25).minimize(loss)

    stages = [lambda x: weight("unused", [1]) * 0 + scalar() ** 2, tf.reduce_sum]
    losses, variables = run_once(
        stages, None, counting(), pipeline_depth=2, repeat_count=2, optimizer_stage=optimizer_stage
    )
    assert (losses[0].tolist(), variables["w"]) == ([10, 2.5, 0.625, 0.15625], 1 / 16)


def test_batch_serialization_accumulates_more_micro_batches():
    losses, variables = run_once(
        [lambda x: scalar() * x, same], 2, counting(), batch_serialization_iterations=3, optimizer_function=sgd()
    )
    assert (losses[0].tolist(), variables["w"]) == ([0, 1, 2, 3, 4, 5], -14)


def test_concurrent_stages_get_the_same_arguments_and_join_their_results():
    stages = [[lambda x: scalar("a") * x, lambda x: (scalar("b") * 2, x)], lambda a, b, x: a + b * x]
    losses, variables = run_once(stages, 3, counting(), device_mapping=[[0, 1], 0], optimizer_function=sgd())
    assert (losses[0].tolist(), variables) == ([0, 3, 6], {"a": -2, "b": -5})


def test_the_count_may_be_fed():
    count, infeed = tf.placeholder(tf.int64), counting()
    stages = [lambda x: scalar(value=0) * x, same]
    op = ps.pipeline(
        stages, count, infeed_queue=infeed, optimizer_function=sgd(), outfeed_mask=[True], reduction_method="mean"
    )
    with started(infeed) as session:
        for fed, expected in [(3, -1), (1, -4), (5, -10)]:
            session.run(op, {count: fed})
            assert session.run(scalar()) == expected
        with pytest.raises(tf.errors.InvalidArgumentError, match="must be 1 or more"):
            session.run(op, {count: 0})
