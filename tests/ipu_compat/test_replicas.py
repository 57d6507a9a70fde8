"""The replica count follows from the configuration, in pipelines, in loops and in the code around them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ipu_compat
from pipestages.tfcompat import tf
from tests.ipu_compat.programs import (
    RATE,
    Program,
    compiled,
    configure,
    counting,
    descent,
    first,
    identity,
    last,
    pairs,
    plain_training,
    started,
)


@pytest.mark.parametrize("stages, ipus, shape", [(2, 8, (2, 4)), (3, 4, (3,))])
def test_replicas_take_the_elements_in_turn(ipu, stages, ipus, shape):
    configure(ipu, ipus)
    (results,) = Program(ipu, [identity] * stages, stages, counting()).run().results()
    assert_array_equal(results, np.arange(np.prod(shape)).reshape(shape))


def test_a_replicated_pipeline_trains_with_the_options_of_an_old_release(ipu):
    options = ipu.utils.auto_select_ipus(ipu.utils.create_ipu_config(profiling=False), 4)
    ipu.utils.configure_ipu_system(options)
    function = descent(ipu, wrap=ipu.cross_replica_optimizer.CrossReplicaOptimizer)
    program = Program(ipu, [first, last], 4, pairs(), repeat_count=2, optimizer_function=function)
    assert_allclose(program.run().weights(), plain_training(2, 4, replicas=2)[0], rtol=1e-5)


def test_a_late_configuration_is_refused_if_it_changes_the_count_and_nothing_is_read(ipu, caplog):
    program = Program(ipu, [identity] * 2, 2, counting())
    configure(ipu, 4)
    with pytest.raises(tf.errors.FailedPreconditionError, match="too late.*2 replica.*built for 1.*--ipus 4"):
        program.run()
    configure(ipu, 1)
    with pytest.raises(tf.errors.InternalError, match="number of shards needs to divide"):
        program.run()
    configure(ipu, 2, allow_recompute=True)
    assert_array_equal(program.run().results(), [[0, 1]])
    assert "nothing is recomputed" in caplog.text


def test_a_graph_for_replicas_does_not_run_once_their_configuration_is_gone(ipu):
    configure(ipu, 4)
    program = Program(ipu, [identity] * 2, 2, counting())
    ipu.config.reset_ipu_configuration()
    with pytest.raises(tf.errors.FailedPreconditionError, match="built for 2"):
        program.run()


def test_announced_ipus_and_the_factor_of_an_old_queue_make_a_late_configuration_work(ipu):
    with ipu_compat.installed(ipus=4):
        announced = Program(ipu, [identity] * 2, 2, counting())
    queue = ipu.ipu_outfeed_queue.IPUOutfeedQueue("outfeed", replication_factor=2)
    old = Program(ipu, [identity] * 2, 2, counting(), outfeed_queue=queue)
    configure(ipu, 4)
    assert_array_equal(announced.run().results(), [[[0, 1], [2, 3]]])
    assert_array_equal(old.run().session.run(queue.dequeue()), [[[0, 1], [2, 3]]])


def test_each_device_has_its_own_count_and_hardware_ids_are_reported(ipu, caplog):
    configure(ipu, [1, 4])
    with ipu.scopes.ipu_scope("/device:IPU:1"):
        total = ipu.ipu_compiler.compile(lambda: ipu.cross_replica_ops.cross_replica_sum(1.5))
    assert tf.Session().run(total) == [6]
    configure(ipu, [], select_ipus=[16])
    assert tf.Session().run(compiled(ipu, lambda: ipu.cross_replica_ops.cross_replica_sum(1.5))) == [1.5]
    assert "runs with 1 replica" in caplog.text


def training_loop(ipu, wrap, length, shards=(0, 0)):
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(pairs()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body(total, x, y):
        with ipu.scopes.ipu_shard(shards[0]):
            x, y = first(x, y)
        with ipu.scopes.ipu_shard(shards[1]):
            loss = last(x, y)
        tf.train.GradientDescentOptimizer(9.0).minimize(loss)  # not returned, so it must not run
        return total + loss, wrap().minimize(loss), outfeed.enqueue(loss)

    def program():
        total = ipu.loops.repeat(length, body, [0.0], infeed)
        return total, ipu.cross_replica_ops.cross_replica_sum(total / 2)

    return compiled(ipu, program), outfeed.dequeue(), started(infeed)


@pytest.mark.parametrize(
    "ipus, shards, replicas, adam", [(2, (0, 0), 2, True), (8, (0, 1), 4, False), (2, (0, 1), 1, False)]
)
def test_a_replicated_loop_trains_as_a_plain_one(ipu, ipus, shards, replicas, adam):
    configure(ipu, ipus)
    kind = tf.train.AdamOptimizer if adam else tf.train.GradientDescentOptimizer
    totals, dequeue, session = training_loop(ipu, lambda: ipu.optimizers.CrossReplicaOptimizer(kind(RATE)), 3, shards)
    weights, losses = plain_training(6, 1, replicas, adam)
    session.run(totals)
    second_run = losses.reshape(6, replicas)[3:]
    assert_allclose(session.run(totals), [second_run[:, 0].sum(), second_run.sum() / 2], rtol=1e-4)
    assert_allclose(session.run(tf.trainable_variables()), weights, rtol=1e-5)
    assert_allclose(session.run(dequeue), losses.reshape(6, replicas).squeeze(), rtol=1e-4)


def test_a_replicated_loop_may_use_static_shapes(ipu):
    """The engine replaces them with constants, which must not wait for the loop's first values."""
    configure(ipu, 2)
    total = compiled(ipu, lambda: ipu.loops.repeat(2, lambda x: x + tf.raw_ops.Shape(input=x), [[0]]))
    assert tf.Session().run(total) == [[2]]


def test_a_replicated_loop_refuses_weights_that_would_drift(ipu):
    configure(ipu, 2)
    with pytest.raises(ValueError, match="CrossReplicaOptimizer"):
        training_loop(ipu, lambda: tf.train.GradientDescentOptimizer(RATE), 2)


def test_straight_code_has_replicas_too(ipu):
    configure(ipu, 4)
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def program():
        x = infeed._dequeue() * 10 + tf.cast(ipu.replication_ops.replication_index(), tf.float32)
        return outfeed.enqueue([x, ipu.cross_replica_ops.cross_replica_mean(x, replica_group_size=2), 7])

    op, session = compiled(ipu, program), started(infeed)
    session.run(op)
    assert_array_equal(session.run(outfeed.dequeue()), [[[0, 11, 22, 33]], [[5.5, 5.5, 27.5, 27.5]], [[7] * 4]])


def test_what_replicas_cannot_do_is_refused(ipu):
    configure(ipu, 2)
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting())

    def late_shard():
        ipu.replication_ops.replication_index()
        with ipu.scopes.ipu_shard(1):
            pass

    for program, phrase in [
        (lambda: tf.cond(tf.constant(True), infeed._dequeue, infeed._dequeue), "inside a tf.cond"),
        (late_shard, "already been built for 2"),
    ]:
        with pytest.raises(NotImplementedError, match=phrase):
            compiled(ipu, program)


def test_straight_code_writes_only_what_the_replicas_agree_on(ipu):
    configure(ipu, 2)
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices([3.0, 3.0, 4.0, 5.0]))
    op, session = compiled(ipu, lambda: tf.get_variable("w", []).assign(infeed._dequeue()).op), started(infeed)
    session.run(op)
    with pytest.raises(tf.errors.InvalidArgumentError, match="differs between replicas"):
        session.run(op)
    assert session.run(tf.trainable_variables()) == [3]


def test_an_op_that_counts_replicas_outside_a_computation_runs_on_one_ipu_only(ipu):
    with tf.device("/device:IPU:0"):
        total = ipu.cross_replica_ops.cross_replica_sum(1.5)
    assert tf.Session().run(total) == 1.5
    configure(ipu, 2)
    with pytest.raises(tf.errors.UnimplementedError, match="ipu_compiler.compile"):
        tf.Session().run(total)
