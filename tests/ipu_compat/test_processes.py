"""`popdist` and `ipu.horovod` in one process."""

import pytest

from ipu_compat.symbols import NotSupported
from pipestages.tfcompat import tf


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
    assert popdist.tensorflow.set_ipu_config(ipu.config.IPUConfig(), ipus_per_replica=4).auto_select_ipus == 4


def test_several_processes_are_refused(ipu, monkeypatch):
    import popdist
    from tensorflow.python.ipu.horovod.popdist_strategy import PopDistStrategy

    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    for call in (popdist.isPopdistEnvSet, ipu.horovod.init, lambda: ipu.horovod.allreduce(1.0), PopDistStrategy):
        with pytest.raises(NotSupported, match="Run one process"):
            call()
