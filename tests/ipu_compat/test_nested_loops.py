"""Pipelines and loops inside loops, and loops with a condition, with one replica and with several."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipestages.tfcompat import tf
from tests.ipu_compat.programs import (
    RATE,
    X,
    compiled,
    configure,
    counting,
    first,
    identity,
    last,
    pairs,
    plain_training,
    started,
)


def queues(ipu, dataset):
    return ipu.ipu_infeed_queue.IPUInfeedQueue(dataset), ipu.ipu_outfeed_queue.IPUOutfeedQueue()


@pytest.mark.parametrize("ipus, replicas", [(None, 1), (2, 1), (4, 2)])
def test_a_pipeline_in_a_loop_takes_the_loops_values(ipu, ipus, replicas):
    infeed, outfeed = queues(ipu, pairs())
    if ipus:
        configure(ipu, ipus)

    def optimizer_function(rate, loss):
        optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(rate))
        return ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    def body(rate):
        decay = tf.get_variable("decay", initializer=0.5, trainable=False)
        stages = [lambda rate, x, y: (rate, *first(x, y)), lambda rate, x, y: (rate, last(x, y))]
        keywords = {"infeed_queue": infeed, "outfeed_queue": outfeed, "optimizer_function": optimizer_function}
        return rate * decay, ipu.pipelining_ops.pipeline(stages, 4, inputs=[rate], outfeed_loss=True, **keywords)

    rate, session = compiled(ipu, lambda: ipu.loops.repeat(3, body, RATE)), started(infeed)
    weights, losses = np.array([1.0, 2.0]), []
    for step, x in enumerate(X[: 12 * replicas].reshape(3, -1, 2)):
        error = x * weights.prod() - 3 * x
        losses += list(np.mean(error**2, 1))
        weights = weights - RATE * 0.5**step * np.mean(2 * error * x, 1).sum() / replicas * weights[::-1]
    assert_allclose(session.run(rate), [RATE / 8])
    assert_allclose(session.run(tf.trainable_variables()), weights, rtol=1e-5)
    assert_allclose(session.run(outfeed.dequeue()).ravel(), losses, rtol=1e-4)
    assert [variable.op.name for variable in tf.global_variables()] == ["decay", "a", "b"]


def test_a_pipeline_in_a_loop_with_a_condition_may_change_its_count(ipu):
    configure(ipu, 2)
    infeed, outfeed = queues(ipu, counting())

    def numbered(x):
        return x, ipu.internal_ops.get_current_iteration_counter()

    def body(count):
        return count + 2, ipu.pipelining_ops.pipeline(
            [numbered, identity], count, infeed_queue=infeed, outfeed_queue=outfeed
        )

    count, session = compiled(ipu, lambda: ipu.loops.while_loop(lambda n: n < 5, body, 2)), started(infeed)
    assert session.run(count) == [6]
    assert_array_equal(session.run(outfeed.dequeue()), [range(6), [0, 1, 0, 1, 2, 3]])


def test_a_variable_that_a_second_call_of_the_body_would_make_anew_is_refused(ipu):
    def body():
        scale = tf.Variable(lambda: 1.0, name="scale")
        return ipu.pipelining_ops.pipeline([identity] * 2, 2, inputs=scale, outfeed_queue=queues(ipu, counting())[1])

    configure(ipu, 2)
    with pytest.raises(NotImplementedError, match="scale again. Make that variable before the loop"):
        compiled(ipu, lambda: ipu.loops.repeat(2, body))


@pytest.mark.parametrize("ipus, shard, count, adam", [(2, 0, 1, True), (2, 0, 2, False), (4, 1, 1, False)])
def test_a_replicated_while_loop_trains_as_a_plain_one(ipu, ipus, shard, count, adam):
    configure(ipu, ipus)
    infeed, outfeed = queues(ipu, pairs())
    optimizer = (tf.train.AdamOptimizer if adam else tf.train.GradientDescentOptimizer)(RATE)
    optimizer = ipu.optimizers.CrossReplicaOptimizer(optimizer)
    optimizer = optimizer if count == 1 else ipu.optimizers.GradientAccumulationOptimizerV2(optimizer, count)

    def body(step, total, x, y):
        with ipu.scopes.ipu_shard(shard):
            loss = last(*first(x, y))
        return step + 1, total + loss, optimizer.minimize(loss), outfeed.enqueue(loss)

    def program():
        step, total = ipu.loops.while_loop(lambda step, total: step < 4, body, [0, 0.0], infeed)
        return step, total, ipu.cross_replica_ops.cross_replica_sum(total)

    results, session = compiled(ipu, program), started(infeed)
    weights, losses = plain_training(4 // count, count, 2, adam)
    assert_allclose(session.run(results), [4, losses[::2].sum(), losses.sum()], rtol=1e-4)
    assert_allclose(session.run(tf.trainable_variables()), weights, rtol=1e-5)
    assert_allclose(session.run(outfeed.dequeue()), losses.reshape(4, 2), rtol=1e-4)


def test_replicas_have_to_agree_on_a_condition(ipu):
    configure(ipu, 2)
    infeed, _ = queues(ipu, counting())

    def total_while(condition):
        return compiled(ipu, lambda: ipu.loops.while_loop(condition, lambda total, x: total + x, 0.0, infeed))

    joint = total_while(lambda total: ipu.cross_replica_ops.cross_replica_sum(total) < 10)
    own, session = total_while(lambda total: total < 7), started(infeed)
    assert session.run(joint) == [0 + 2 + 4]
    with pytest.raises(tf.errors.InvalidArgumentError, match="condition differs between replicas"):
        session.run(own)  # on 6 and 7


def test_a_while_loop_without_an_infeed_finds_out_whether_its_replicas_differ(ipu):
    configure(ipu, 2)
    outfeeds = [ipu.ipu_outfeed_queue.IPUOutfeedQueue() for _ in range(2)]

    def same(x):
        return ipu.cross_replica_ops.cross_replica_sum(x), outfeeds[0].enqueue(x)

    def own(x):
        return x + 1, outfeeds[1].enqueue(x * 10 + ipu.replication_ops.replication_index())

    def program(x):
        doubled = ipu.loops.while_loop(lambda x: x < 5, same, x)
        return doubled, ipu.loops.while_loop(lambda x: True, own, 0, maximum_iterations=2)

    session = tf.Session()
    assert session.run(compiled(ipu, program, 1.0)) == [8, 2]
    found = [values.tolist() for values in session.run([outfeed.dequeue() for outfeed in outfeeds])]
    assert found == [[[1, 1], [2, 2], [4, 4]], [[0, 1], [10, 11]]]


def test_a_while_loop_that_is_the_same_in_all_replicas_has_a_gradient(ipu):
    configure(ipu, 2)
    slope = compiled(ipu, lambda x: tf.gradients(ipu.loops.while_loop(lambda y: y < 9, tf.square, x), x), 2.0)
    assert tf.Session().run(slope) == [4 * 2**3]


def test_replicated_loops_nest(ipu):
    configure(ipu, 2)
    infeed, outfeed = queues(ipu, counting())

    def epoch(total):
        total = ipu.loops.repeat(3, lambda total, x: total + x, total, infeed)
        return total, outfeed.enqueue([total, ipu.cross_replica_ops.cross_replica_mean(total)])

    total, session = compiled(ipu, lambda: ipu.loops.repeat(2, epoch, 0.0)), started(infeed)
    assert session.run(total) == [30]
    assert_array_equal(session.run(outfeed.dequeue()), [[[6, 9], [30, 36]], [[7.5, 7.5], [33, 33]]])


def test_the_gradient_of_a_replicated_loop_is_refused_and_not_left_out(ipu):
    configure(ipu, 2)

    def program():
        inner, outer = tf.get_variable("inner", initializer=2.0), tf.get_variable("outer", initializer=3.0)
        return tf.gradients(outer * ipu.loops.repeat(2, lambda x: x * inner, 1.0), [inner, outer])

    with pytest.raises(LookupError, match="loops.repeat has no gradient"):
        compiled(ipu, program)
