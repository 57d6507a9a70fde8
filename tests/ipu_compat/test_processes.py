"""`popdist` and `ipu.horovod` in one process."""

import pytest
from numpy.testing import assert_allclose

from ipu_compat.symbols import NotSupported
from pipestages.tfcompat import tf
from tests.ipu_compat.programs import RATE, first, last, pairs, plain_training, started


def test_horovods_collectives_are_identities(ipu):
    from tensorflow.python.ipu import horovod as hvd

    hvd.init()
    x = tf.constant([1.0, 2.0])
    with tf.Session() as session:
        found = session.run([hvd.allreduce(x), hvd.allreduce(x, op=hvd.Sum), hvd.allgather(x), hvd.broadcast(x, 0)])
    assert [value.tolist() for value in found] == [[1, 2]] * 4
    assert (hvd.size(), hvd.rank(), hvd) == (1, 0, ipu.distributed)
    with pytest.raises(ValueError, match="root_rank is 1"):
        hvd.broadcast(x, 1)
    with pytest.raises(ValueError, match="op must be"):
        hvd.allreduce(x, op="Max")


def test_popdist_describes_one_replica(ipu):
    import popdist.tensorflow

    assert not popdist.isPopdistEnvSet()
    assert [popdist.getNumInstances(), popdist.getInstanceIndex(), popdist.getNumTotalReplicas()] == [1, 0, 1]
    assert [popdist.getReplicaIndexOffset(), popdist.getNumIpusPerReplica()] == [0, 1]
    assert popdist.tensorflow.set_ipu_config(ipu.config.IPUConfig(), ipus_per_replica=4).auto_select_ipus == 4


def test_several_processes_are_refused(ipu, monkeypatch):
    import popdist
    from tensorflow.python.ipu.horovod.popdist_strategy import PopDistStrategy

    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    for call in (popdist.isPopdistEnvSet, ipu.horovod.init, lambda: ipu.horovod.allreduce(1.0), PopDistStrategy):
        with pytest.raises(NotSupported, match="Run one process"):
            call()


def resolver(workers):
    """It only lists addresses; nothing connects to them."""
    cluster = tf.train.ClusterSpec({"worker": [f"localhost:{port + 1}" for port in range(workers)]})
    return tf.distribute.cluster_resolver.SimpleClusterResolver(cluster)


@pytest.mark.parametrize("kind", ["popdist", "multi_worker"])
def test_under_a_strategy_one_process_is_the_ordinary_program(ipu, kind):
    multi_worker = ipu.ipu_multi_worker_strategy.IPUMultiWorkerStrategy
    strategy = multi_worker(resolver(1)) if kind == "multi_worker" else ipu.horovod.popdist_strategy.PopDistStrategy()

    def body(total, x, y):
        loss = last(*first(x, y))
        return total + loss, tf.train.GradientDescentOptimizer(RATE).minimize(loss)

    with strategy.scope():
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(strategy.experimental_distribute_dataset(pairs()))
        program = [lambda: ipu.loops.repeat(3, body, 0.0, infeed)]
        total = strategy.reduce(
            tf.distribute.ReduceOp.SUM, strategy.experimental_run_v2(ipu.ipu_compiler.compile, program), 0
        )
    session, (weights, losses) = started(infeed), plain_training(3, 1)
    assert_allclose(session.run(total), losses.sum() / strategy.num_replicas_in_sync, rtol=1e-5)
    assert_allclose(session.run(tf.trainable_variables()), weights, rtol=1e-5)
    with pytest.raises(NotSupported, match="has 2 tasks"):
        multi_worker(resolver(2))
