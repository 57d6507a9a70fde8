"""What a pipeline computes and outfeeds."""

import collections
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipestages.engine.registry import built_pipelines
from pipestages.tfcompat import tf
from tests.ipu_compat.programs import (
    RATE,
    Program,
    compiled,
    configure,
    counting,
    descent,
    execute,
    first,
    identity,
    last,
    needs_keras,
    pairs,
    plain_training,
    started,
)


def weight(value=1.0, name="w", **keywords):
    return tf.get_variable(name, initializer=value, **keywords)


@pytest.mark.parametrize("schedule, adam", [("Grouped", False), ("Interleaved", True), ("Sequential", False)])
def test_runs_carry_on_as_the_serial_program_does(ipu, schedule, adam):
    configure(ipu, 2, allow_recompute=schedule != "Grouped")
    kind = tf.train.AdamOptimizer if adam else tf.train.GradientDescentOptimizer
    step = tf.train.create_global_step()
    program = Program(
        ipu,
        [first, last],
        4,
        pairs(),
        repeat_count=2,
        optimizer_function=descent(ipu, kind=kind, apply_gradients_kwargs={"global_step": step}),
        pipeline_schedule=ipu.pipelining_ops.PipelineSchedule[schedule],
        name="named",
    )
    assert program.op.outputs == []
    assert [variable.op.name for variable in tf.trainable_variables()] == ["a", "b"]
    assert len(tf.global_variables()) == (9 if adam else 3)
    assert all(built_pipelines(program.op.graph)[0].spec.recomputation.stages) == (schedule != "Grouped")
    weights, losses = plain_training(4, 4, adam=adam)
    assert_allclose(program.run().run().weights(), weights, rtol=1e-4)
    assert_allclose(program.results(), [losses], rtol=1e-3, atol=1e-7)
    assert program.session.run(step) == 4
    assert program.results()[0].shape == (0,)


def test_inputs_come_first_a_dict_by_keyword_and_each_function_is_called_once(ipu):
    calls = []

    def entry(scale, offset, **element):
        calls.append("entry")
        return element["b"] * scale + offset, element["inner"]["i"], scale, scale

    def double(x, integer, *ignored):
        calls.append("double")
        return 2 * x, integer

    dataset = counting().map(lambda x: ({"b": x, "inner": {"i": tf.cast(x, tf.int32)}},))
    scale, count = tf.placeholder(tf.float32, []), tf.placeholder(tf.int64, [])
    stages = [functools.partial(entry), double, double, lambda x, integer: {"x": x, "i": integer}]
    program = Program(ipu, stages, count, dataset, inputs=[scale, 1.0], device_mapping=[1, 0, 1, 1])
    results = program.run({scale: 3, count: 4}).run({scale: 1, count: 8}).results()
    assert calls == ["entry", "double", "double"] and program.infeed.number_of_tuple_elements == 2
    assert_array_equal(results["i"], range(12))
    assert_array_equal(results["x"], 4 * (np.arange(12) * np.repeat([3, 1], [4, 8]) + 1))


def test_without_an_infeed_each_micro_batch_sees_the_inputs_and_a_nested_list_is_stacked(ipu):
    program = Program(ipu, [lambda c: ([c, c + 1], 5.0), lambda pair, five: pair * five], 2, inputs=[2.0])
    results = program.run().results()
    assert isinstance(results, list)
    assert_array_equal(results, [[[10, 15], [10, 15]]])


def test_a_namedtuple_is_spread_by_position_and_mode_last_keeps_the_newest(ipu):
    pair = collections.namedtuple("Pair", "left right")
    mode, dataset = ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST, counting(4).map(lambda x: pair(x, 2 * x))
    program = Program(ipu, [lambda a, b: b - a, identity], 4, dataset, mode)
    with pytest.raises(tf.errors.FailedPreconditionError, match="Trying to get the last value from an"):
        program.results()
    assert program.run().results() == [3]


@pytest.mark.parametrize(
    "keywords, expected",
    [
        ({}, [[0.5] * 8, [1.0] * 8]),
        ({"outfeed_mask": [True, False]}, [[1.0] * 8]),
        ({"outfeed_loss": True}, np.full(8, 4.0)),
        ({"accumulate_outfeed": True, "reduction_method": "mean"}, [[2.0, 2.0], [4.0, 4.0]]),
        ({"accumulate_outfeed": True, "outfeed_loss": True}, np.full(2, 16.0)),
    ],
    ids=["all", "mask", "loss", "sums", "sums of the loss"],
)
def test_what_training_outfeeds(ipu, keywords, expected):
    def optimizer_function(rate, loss):
        return ipu.pipelining_ops.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(0 * rate), 4 * loss)

    stages = [identity, lambda rate: (rate, weight())]
    program = Program(ipu, stages, 4, inputs=[0.5], repeat_count=2, optimizer_function=optimizer_function, **keywords)
    results = program.run().results()
    assert type(results) is type(expected)
    assert_array_equal(results, expected)


@pytest.mark.parametrize("dtype, total", [(None, np.inf), (lambda value: tf.float32, 240000)], ids=["own", "float32"])
def test_inference_accumulates_in_the_dtype_asked_for(ipu, dtype, total):
    inputs = [np.float16(30000)]
    program = Program(ipu, [identity] * 2, 8, inputs=inputs, accumulate_outfeed=True, accumulate_outfeed_dtype=dtype)
    assert_array_equal(program.run().results(), [[total]])


@pytest.mark.parametrize("method, expected", [("SUM", -1), ("mean", 1.25), ("Running_Mean", 1.25)])
def test_reductions(ipu, method, expected):
    stages = [lambda: weight(2.0) * 1.5, lambda x: x + 1]
    program = Program(ipu, stages, 4, optimizer_function=descent(ipu, 0.5), reduction_method=method)
    assert program.run().weights() == [pytest.approx(expected)]


def test_compute_gradients_runs_for_each_micro_batch_and_apply_gradients_once(ipu):
    each, once = (ipu.ipu_outfeed_queue.IPUOutfeedQueue() for _ in range(2))

    class Inspecting(tf.train.GradientDescentOptimizer):
        def compute_gradients(self, loss, limit):
            ((gradient, variable),) = super().compute_gradients(loss)
            with tf.control_dependencies([each.enqueue(gradient)]):
                return [(tf.minimum(gradient, limit), variable)]

        def apply_gradients(self, pairs):
            ((gradient, variable),) = pairs
            extra = weight(2.0, "extra", trainable=False)
            with tf.control_dependencies([once.enqueue(gradient)]):
                return tf.group(super().apply_gradients([(gradient + extra, variable)]), extra.assign_add(2.0))

    function = descent(ipu, 0.5, kind=Inspecting, compute_gradients_args=(1.0,))
    stages = [lambda: weight() * [1.0, 2.0], identity]  # a loss that is no scalar is differentiated as its sum
    program = Program(ipu, stages, 8, repeat_count=2, optimizer_function=function).run()
    assert program.weights() == [1 - 0.5 * (8 + 2) - 0.5 * (8 + 4)]
    assert_array_equal(program.session.run(each.dequeue()), [3] * 16)
    assert_array_equal(program.session.run(once.dequeue()), [8, 8])


def test_apply_gradients_gets_the_accumulators_dtype_and_a_static_shape(ipu):
    seen = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    class Watching(tf.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs):
            assert pairs[0][0].dtype == tf.float32 and pairs[0][0].shape.as_list() == [1]
            return seen.enqueue(pairs[0][0])

    stages = [lambda: weight(np.zeros(1, np.float16)) * 65504, identity]
    keywords = {"gradient_accumulation_dtype": np.float32, "reduction_method": "MEAN"}
    program = Program(ipu, stages, 8, optimizer_function=descent(ipu, kind=Watching), **keywords).run()
    assert program.session.run(seen.dequeue()) == [[65504]]


def test_a_variable_that_does_not_affect_the_loss_gets_a_zero_gradient(ipu):
    stages = [lambda x: (x * weight(), x), lambda unused, x: x]
    assert Program(ipu, stages, 4, counting(), optimizer_function=descent(ipu)).run().weights() == [1]


def test_loops_custom_gradients_and_a_shared_variable_train(ipu):
    @tf.custom_gradient
    def tripled_slope(x):
        return tf.identity(x), lambda gradient: 3 * gradient

    def times_w(x):
        with tf.variable_scope("shared", reuse=tf.AUTO_REUSE):
            return x * weight(2.0)

    def doubled_twice(x):
        return tf.while_loop(lambda x: True, lambda x: 2 * x, [tripled_slope(x)], maximum_iterations=2)

    stages, function = [times_w, doubled_twice, times_w], descent(ipu, 0.01)
    program = Program(ipu, stages, 6, inputs=[1.0], device_mapping=[0, 1, 0], optimizer_function=function)
    assert program.run().weights() == [pytest.approx(2 - 0.01 * 6 * (3 * 4 * 2 + 4 * 2))]


@needs_keras
def test_each_stage_has_collections_of_its_own_and_batch_norm_uses_the_micro_batch(ipu):
    layers = execute("import tensorflow as tf")["tf"].layers

    def normalised(x):
        tf.losses.add_loss(tf.constant(100.0))
        return layers.batch_normalization(x, training=True, epsilon=0)

    def total(x):
        tf.losses.add_loss(tf.reduce_max(x))
        return tf.losses.get_total_loss()

    dataset = counting().map(lambda x: tf.stack([[x], [3 * x + 1]]))
    assert_allclose(Program(ipu, [normalised, total], 2, dataset).run().results(), [[1, 1]], rtol=1e-4)
    assert tf.get_collection(tf.GraphKeys.UPDATE_OPS) == tf.losses.get_losses() == []


def test_recomputation_keeps_the_forward_draws(ipu):
    configure(ipu, 2, allow_recompute=True)
    checkpoint = ipu.pipelining_ops.recomputation_checkpoint
    stages = [lambda: checkpoint(tf.nn.dropout(weight(np.ones(16, np.float32)), rate=0.5)), identity]
    program = Program(ipu, stages, 4, optimizer_function=descent(ipu, 1.0)).run()
    assert_allclose(program.weights()[0], 1 - program.results()[0].sum(0))


def test_concurrent_stages_share_their_arguments_and_join_their_results(ipu):
    stages = [[lambda x: (x, 2 * x), lambda x: 3 * x], identity]
    mapping = [[0, 1], ipu.pipelining_ops._ALL_DEVICES]
    results = Program(ipu, stages, 2, counting(), device_mapping=mapping).run().results()
    assert_array_equal(results, [[0, 1], [0, 2], [0, 3]])


def test_batch_serialization_takes_more_elements(ipu):
    program = Program(ipu, [first, last], 3, pairs(), batch_serialization_iterations=2, optimizer_function=descent(ipu))
    assert_allclose(program.run().weights(), plain_training(1, 6)[0], rtol=1e-5)


def test_an_optimizer_stage_accumulates_by_its_own_optimizer(ipu):
    optimizer = ipu.optimizers.GradientAccumulationOptimizer(tf.train.GradientDescentOptimizer(RATE), 4)
    program = Program(ipu, [first, last], 8, pairs(), optimizer_stage=lambda loss: (loss, optimizer.minimize(loss)))
    weights, losses = plain_training(2, 4)
    assert_allclose(program.run().weights(), weights, rtol=1e-5)
    assert_allclose(program.results(), [losses], rtol=1e-4)


def test_a_graph_may_hold_several_computations_which_share_an_infeed(ipu):
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting())
    outfeeds = [ipu.ipu_outfeed_queue.IPUOutfeedQueue() for _ in range(2)]
    build = functools.partial(ipu.pipelining_ops.pipeline, [identity] * 2, pipeline_depth=2, infeed_queue=infeed)
    ops = [compiled(ipu, functools.partial(build, outfeed_queue=outfeed)) for outfeed in outfeeds]
    session = started(infeed)
    for op in ops:
        session.run(op)
    assert_array_equal(session.run([outfeed.dequeue() for outfeed in outfeeds]), [[[0, 1]], [[2, 3]]])


def test_schedules_are_chosen_by_their_printed_names(ipu):
    schedules = ipu.pipelining_ops.PipelineSchedule
    names = {str(schedule).split(".")[-1]: schedule for schedule in schedules}
    assert names == {"Grouped": 0, "Interleaved": 1, "Sequential": 2}
