"""merge_weight_gradients changes the rounding and nothing else."""

import numpy as np
import pytest

import pipestages as ps
from pipestages.engine.registry import built_pipelines
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.engine import models
from tests.engine.harness import (
    Case,
    assert_same,
    counting,
    dense,
    run_once,
    run_pipelined,
    run_plain,
    sgd,
    squared_error,
    started,
    weight,
)


def wide():
    """A matrix used twice in a stage, a filter, a table with sparse and dense uses, and a matrix too small to gain."""

    def first(x, ids, y):
        h = dense("narrow", x, 8) + tf.gather(weight("table", [12, 8]), ids)
        return dense("twice", dense("twice", h, 8), 8), y

    def middle(h, y):
        image = tf.nn.conv2d(tf.reshape(h, [3, 2, 2, 2]), weight("filter", [3, 3, 2, 2]), 1, "SAME")
        return tf.reshape(tf.nn.bias_add(image, weight("bias", [2])), [3, 8]), y

    return [first, middle, lambda h, y: squared_error(tf.matmul(h, weight("table", [12, 8]), False, True)[:, :4], y)]


def merged_shapes(case):
    shapes = []

    def session():
        segments = built_pipelines(tf.get_default_graph())[0].partition.segments.values()
        shapes.extend(op.outputs[0].shape.as_list() for segment in segments for op in segment.merged)
        return ps.Session()

    return run_pipelined(case, session), sorted(shapes)


@pytest.mark.parametrize(
    "settings, options",
    [
        ({}, {"pipeline_schedule": "ZeroBubble", "recompute": True}),
        ({}, {"pipeline_schedule": "Sequential", "recompute": True}),
        ({"replicas": 2, "reduction": "mean", "optimizer": "adam"}, {"device_mapping": [0, 1, 0]}),
    ],
)
def test_merged_products_equal_the_plain_loop(settings, options):
    case = Case(wide, options={"merge_weight_gradients": 2, **options}, **settings)
    result, shapes = merged_shapes(case)
    assert shapes == [[3, 3, 2, 2], [8, 8], [8, 8], [12, 8]]
    assert_same(result, run_plain(case))


def test_the_bits_do_not_depend_on_the_schedule():
    one, other = (
        run_pipelined(Case(wide, options={"merge_weight_gradients": 4, "pipeline_schedule": name}))
        for name in ("Grouped", "ZeroBubble")
    )
    assert_same(one, other, exactly=True)


def test_a_failed_run_leaves_no_operands_for_the_next():
    def stage(number):
        with tf.control_dependencies([tf.Assert(tf.not_equal(number, 2), ["two"])]):
            return tf.reduce_sum(tf.matmul(tf.fill([1, 4], number), weight("w", [4, 4])))

    with tf.Graph().as_default():
        numbers = tf.placeholder(tf.float32, [4])
        infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(numbers))
        op = ps.pipeline(
            [stage], 4, infeed_queue=infeed, optimizer_function=sgd(), outfeed_mask=[True], merge_weight_gradients=4
        )
        with started() as session:
            before = session.run(weight("w", [4, 4]))
            session.run(infeed.initializer, {numbers: [100, 100, 2, 100]})
            with pytest.raises(tf.errors.InvalidArgumentError, match="two"):
                session.run(op)
            session.run(infeed.initializer, {numbers: [1, 3, 5, 7]})
            session.run(op)
            np.testing.assert_allclose(session.run(weight("w", [4, 4])), before - 16)


@pytest.mark.parametrize("model, cause", [(models.plain, "no weight is large"), (models.weighted_loss, "loss_weight")])
def test_it_says_when_it_has_no_effect(model, cause, caplog):
    run_pipelined(Case(model, steps=1, options={"merge_weight_gradients": 2}))
    assert cause in caplog.text


@pytest.mark.parametrize(
    "options, message",
    [
        ({"merge_weight_gradients": 3, "optimizer_function": sgd()}, "is 3, which must divide .* 4"),
        ({"merge_weight_gradients": 2}, "needs an optimizer_function"),
        ({"merge_weight_gradients": 2, "optimizer_function": sgd(), "reduction_method": "running_mean"}, "SUM or MEAN"),
    ],
)
def test_what_contradicts_it_is_refused(options, message):
    with tf.Graph().as_default(), pytest.raises(UserError, match=message):
        run_once([tf.square], 4, counting(), **options)
