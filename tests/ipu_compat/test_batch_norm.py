"""Batch norm pooled over replicas, against stock batch norm on the batches of a group together."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ipu_compat
from pipestages.tfcompat import tf
from tests.ipu_compat.programs import Program, compiled, configure, descent, identity, started

SETTING = "norms.experimental.distributed_batch_norm_replica_group_size"
REPLICAS, RATE = 4, 0.1
DATA = np.random.RandomState(0).randn(4, REPLICAS, 3, 2, 2, 2).astype("float32")  # 4 micro-batches of 3 pictures


def normalised(x):
    with tf.variable_scope("norm", reuse=tf.AUTO_REUSE):
        shift, gamma, beta = (tf.get_variable(name, initializer=[0.5, 2.0]) for name in ("shift", "gamma", "beta"))
    return tf.nn.fused_batch_norm(tf.tanh(x + shift), gamma, beta)


def loss_of(y, mean, variance):
    return mean, variance, tf.reduce_sum(tf.sin(y))


def on_whole_groups(size, count):
    """The weights after steps of `count` micro-batches, and the moments that each replica saw."""
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [3 * size, 2, 2, 2])
        *moments, loss = loss_of(*normalised(x))
        variables, seen = tf.trainable_variables(), []
        gradients, session = tf.gradients(loss, variables), started()
        for step in DATA.reshape(4 // count, -1, 3 * size, 2, 2, 2):
            found = [session.run([gradients, moments], {x: group}) for group in step]
            seen += [moments for _, moments in found for _ in range(size)]
            for variable, total in zip(variables, np.sum([slopes for slopes, _ in found], 0)):
                variable.load(session.run(variable) - RATE * total / REPLICAS, session)
        return session.run(variables), np.reshape(seen, [4, REPLICAS, 2, 2]).transpose(2, 0, 1, 3)


def dataset():
    return tf.data.Dataset.from_tensor_slices(DATA.reshape(-1, 3, 2, 2, 2))


def test_in_a_pipeline_that_recomputes_and_is_configured_late(ipu):
    function = descent(ipu, RATE, ipu.optimizers.CrossReplicaOptimizer)
    with ipu_compat.installed(ipus=2 * REPLICAS, batch_norm_replicas=2, allow_recompute=True):
        program = Program(ipu, [normalised, loss_of], 4, dataset(), optimizer_function=function)
    configure(ipu, 2 * REPLICAS, allow_recompute=True, **{SETTING: 2})
    weights, moments = on_whole_groups(2, 4)
    assert_allclose(program.run().weights(), weights, atol=1e-4)
    assert_allclose(program.results()[:2], moments, atol=1e-5)


def test_in_a_loop(ipu):
    configure(ipu, REPLICAS, **{SETTING: REPLICAS})
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body(x):
        *moments, loss = loss_of(*normalised(x))
        optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(RATE))
        return optimizer.minimize(loss), outfeed.enqueue(moments)

    op, session = compiled(ipu, lambda: ipu.loops.repeat(4, body, infeed_queue=infeed)), started(infeed)
    session.run(op)
    weights, moments = on_whole_groups(REPLICAS, 1)
    assert_allclose(session.run(tf.trainable_variables()), weights, atol=1e-4)
    assert_allclose(session.run(outfeed.dequeue()), moments, atol=1e-4)


@pytest.mark.parametrize("built, later", [(1, 2), (2, 1)])
def test_another_size_after_the_graph_is_built_is_refused(ipu, built, later):
    configure(ipu, 4, **{SETTING: built})
    program = Program(ipu, [normalised, identity], 2, dataset())
    configure(ipu, 4, **{SETTING: later})
    with pytest.raises(tf.errors.FailedPreconditionError, match=f"built for {built}.*--batch-norm-replicas {later}"):
        program.run()
