"""The compiler, the loops, the scopes and the queues, with one replica."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipestages.tfcompat import tf
from tests.ipu_compat.programs import RATE, compiled, configure, counting, first, last, pairs, plain_training, started


def test_the_forms_of_a_compiled_result(ipu):
    counter, outer = tf.get_variable("counter", initializer=0, use_resource=True), tf.constant(3.0)
    (flat,) = compiled(ipu, lambda pair: (pair["x"] * outer, counter.assign_add(1).op), {"x": 2.0})
    nested = compiled(ipu, lambda x: {"x": x, "more": [x + 1]}, 1)
    assert isinstance(compiled(ipu, lambda: None), tf.Operation)
    with started() as session:
        assert session.run([flat, nested]) == [6, {"x": 1, "more": [2]}]
        assert session.run(counter) == 1


@pytest.mark.parametrize(
    "function, phrase",
    [
        (lambda ipu: (tf.no_op(), 1.0), "followed by zero or more Operations"),
        (lambda ipu: {"op": tf.no_op()}, "Operation"),
        (lambda ipu: ipu.ipu_estimator.IPUEstimatorSpec("infer", tf.constant(1)), "contains an EstimatorSpec"),
    ],
)
def test_results_that_cannot_be_compiled(ipu, function, phrase):
    with pytest.raises(ValueError, match=phrase):
        compiled(ipu, lambda: function(ipu))


def test_compiling_needs_an_ipu_scope_and_a_list(ipu):
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        with tf.device("cpu"), pytest.raises(Exception, match="not placed on an IPU"):
            ipu.ipu_compiler.compile(lambda: 1.0)
        with pytest.raises(TypeError, match="inputs must be a list"):
            ipu.ipu_compiler.compile(lambda x: x, tf.constant(1.0))


def test_xla_compile_is_the_vendors_compiler_in_an_ipus_scope_only(ipu):
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting())
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        total = tf.xla.experimental.compile(lambda: ipu.loops.repeat(4, lambda total, x: total + x, 0.0, infeed))
    assert started(infeed).run(total) == [6]
    with tf.Graph().as_default() as graph:
        tf.xla.experimental.compile(lambda x: x + x, [1.0])
        assert "XlaClusterOutput" in [op.type for op in graph.get_operations()]


def test_ipu_devices_work_in_a_plain_session(ipu):
    with tf.variable_scope("outer", use_resource=False), ipu.scopes.ipu_scope("/device:IPU:1"):
        variable = tf.get_variable("w", initializer=2.0)
    with tf.device(lambda op: "/job:localhost/device:IPU:0"):
        square = variable * variable
    assert variable.op.name == "outer/w" and variable.op.type == "VarHandleOp" and started().run(square) == 4


def test_hints_change_nothing_and_host_scopes_do_not_nest(ipu):
    scopes = ipu.scopes

    def function(x):
        with scopes.stochastic_rounding(True), scopes.partials_type(np.float16), scopes.frontend_attribute("a", "b"):
            x += 1
        with scopes.ipu_jit_scope(0), scopes.outside_compilation_scope():
            with pytest.raises(ValueError, match="nesting"), scopes.outside_compilation_scope():
                pass
            return x + 1

    assert tf.Session().run(compiled(ipu, function, 1)) == [3]
    for scope in (scopes.outside_compilation_scope(), scopes.partials_type(tf.int32)):
        with pytest.raises(ValueError), scope:
            pass


@pytest.mark.parametrize("adam", [False, True])
def test_a_training_loop_is_strictly_in_sequence(ipu, adam):
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(pairs()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body(total, x, y):
        loss = last(*first(x, y))
        optimizer = tf.train.AdamOptimizer(RATE) if adam else tf.train.GradientDescentOptimizer(RATE)
        return total + loss, optimizer.minimize(loss), outfeed.enqueue(loss)

    assert not infeed.dequeued and not outfeed.enqueued
    total = compiled(ipu, lambda: ipu.loops.repeat(20, body, 0.0, infeed))
    assert infeed.dequeued and outfeed.enqueued
    weights, losses = plain_training(20, 1, adam=adam)
    with started(infeed) as session:
        assert_allclose(session.run(total), [losses.sum()], rtol=1e-3)
        assert_allclose(session.run(tf.trainable_variables()), weights, rtol=1e-4)
        assert_allclose(session.run(outfeed.dequeue()), losses, rtol=1e-3, atol=1e-6)


def test_a_loop_adds_nothing_to_the_names_of_variables(ipu):
    with tf.name_scope("outer"):
        compiled(ipu, lambda: ipu.loops.repeat(2, lambda x: x + tf.Variable(lambda: 1.0, name="w"), 0.0))
    assert [variable.op.name for variable in tf.global_variables()] == ["outer/w"]


def test_loops_nest_and_spread_only_the_top_level_of_an_element(ipu):
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting(9).map(lambda x: ({"x": x}, 1.0)))

    def add(total, count, features, one):
        return total + features["x"], count + one

    def program():
        values = ipu.loops.repeat(2, lambda *values: ipu.loops.repeat(3, add, values, infeed), [0.0, 0.0])
        return ipu.loops.while_loop(lambda total, count: total < 99, add, values, infeed, maximum_iterations=3)

    results = compiled(ipu, program)
    with started(infeed) as session:
        assert session.run(results) == [36, 9]
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(results)


@pytest.mark.parametrize(
    "body, kind",
    [(lambda x: (tf.no_op(), x), ValueError), (lambda x: (x, x), TypeError), (lambda x: 1, TypeError)]
    + [(lambda x, y: x, TypeError)],
    ids=["order", "count", "dtype", "arity"],
)
def test_a_body_must_fit_the_loops_values(ipu, body, kind):
    with pytest.raises(kind, match="loop's body"):
        ipu.loops.repeat(2, body, [1.0])


def test_an_infeed_is_initialized_deleted_and_initialized_again(ipu):
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting())
    element, initializer = compiled(ipu, infeed._dequeue), infeed.initializer
    with pytest.raises(ValueError, match="`initializer` function can only be accessed once."):
        assert infeed.initializer
    with pytest.raises(ValueError, match="get_next"):
        infeed.get_next()
    with tf.Session() as session:
        with pytest.raises(tf.errors.NotFoundError, match="Infeed with id="):
            session.run(infeed.deleter)
        for _ in range(2):
            session.run(initializer)
            assert [session.run(element) for _ in range(2)] == [[0], [1]]
            session.run(infeed.deleter)


def test_the_limits_of_an_infeed(ipu):
    make = ipu.ipu_infeed_queue.IPUInfeedQueue
    with pytest.raises(ValueError, match="Output shape .* is not fully defined"):
        make(counting().batch(2))
    for depth in (-1, 256):
        with pytest.raises(ValueError, match="prefetch_depth must be greater than zero"):
            make(counting(), prefetch_depth=depth)
    for dataset, kind, phrase in [
        (tf.data.Dataset.range(4), tf.errors.FailedPreconditionError, "Unsupported datatype int64 on index 0 of feed"),
        (tf.data.Dataset.from_tensors(tf.zeros([0])), tf.errors.InvalidArgumentError, "cannot be empty"),
    ]:
        infeed = make(dataset)
        op = compiled(ipu, lambda infeed=infeed: ipu.loops.repeat(1, lambda x: None, infeed_queue=infeed))
        with pytest.raises(kind, match=phrase):
            started(infeed).run(op)


def test_an_outfeed_takes_any_nest_once_in_each_graph(ipu):
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    for _ in range(2):
        with tf.Graph().as_default():
            with pytest.raises(ValueError, match="has not been enqueued"):
                outfeed.dequeue()
            op = compiled(ipu, lambda: outfeed.enqueue({0: 1.0, 1: (tf.get_variable("w", initializer=2),)}))
            with pytest.raises(ValueError, match="can only be enqueued once"):
                outfeed.enqueue(1.0)
            with started() as session:
                with pytest.raises(tf.errors.NotFoundError):
                    session.run(outfeed.deleter)
                session.run(op)
                assert session.run(outfeed.dequeue()) == {0: [1], 1: ([2],)}
                session.run(op)
                session.run(outfeed.deleter)
                assert session.run(outfeed.dequeue())[0].shape == (0,)


def test_another_thread_dequeues_while_the_loop_runs(ipu):
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    op = compiled(ipu, lambda: ipu.loops.repeat(200, lambda i: (i + 1, outfeed.enqueue(i)), 0))
    dequeue, entries = outfeed.dequeue(), []
    with tf.Session() as session:
        device = threading.Thread(target=session.run, args=[op])
        device.start()
        while device.is_alive():
            entries += list(session.run(dequeue))
        assert_array_equal(entries + list(session.run(dequeue)), range(200))


def test_queues_take_the_arguments_of_old_releases(ipu):
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue, ipu.ipu_outfeed_queue.IPUOutfeedQueue
    mode = ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST
    assert infeed(counting(), "name", 0, 1, 4, 7).native.prefetch_depth == 7
    assert infeed(counting(), 0, 5, feed_name="name", data_to_prefetch=2).native.prefetch_depth == 5
    queues = [outfeed(mode), outfeed("name", mode, 0, 1, 8), outfeed("name", None, False)]
    assert [queue.outfeed_mode for queue in queues] == [mode] * 3
    for wrong in ({"outfeed_mode": "all"}, {"device_ordinal": -1}, {"device_ordinal": "0"}, {"buffer_depth": 0}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            outfeed(**wrong)


def test_the_ipus_scope_may_be_inside_the_computation_and_summaries_are_dropped(ipu):
    def add(total):
        tf.summary.scalar("total", total)
        return total + ipu.cross_replica_ops.cross_replica_sum(1.0)

    def program():
        with ipu.scopes.ipu_scope("/device:IPU:1"):
            return ipu.loops.repeat(2, add, 0.0)

    configure(ipu, [1, 2])
    assert tf.Session().run(ipu.ipu_compiler.compile(program)) == [4] and tf.summary.merge_all() is None
    assert isinstance(ipu.ipu_compiler.compile(tf.no_op), tf.Operation)  # which needs no device
