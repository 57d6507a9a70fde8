"""`install()`, the names that it makes importable, and the table of them in the docs."""

import builtins
import importlib
import os
import sys
from pathlib import Path

import pytest

import ipu_compat
from ipu_compat import limits
from ipu_compat.table import symbol_table
from pipestages.core.backends import ENGINE, VENDOR_PACKAGE, choose_backend
from pipestages.tfcompat import tf

# What Graphcore's applications and tutorials use, apart from the names in test_refused.py.
USED = """
    config.DeviceConnectionType config.IPUConfig config.MergeRemoteBuffersBehaviour config.SchedulingAlgorithm
    config.SelectionOrder config.StochasticRoundingBehaviour config.reset_ipu_configuration
    cross_replica_ops.cross_replica_mean cross_replica_ops.cross_replica_sum embedding_ops.embedding_lookup
    cross_replica_optimizer.CrossReplicaOptimizer gradient_accumulation.GradientAccumulationReductionMethod
    horovod.Sum horovod.allgather horovod.allreduce horovod.broadcast horovod.init image_ops.normalise_image
    horovod.popdist_strategy.PopDistStrategy ipu_compiler.compile ipu_estimator.IPUEstimator
    ipu_infeed_queue.IPUInfeedQueue ipu_outfeed_queue.IPUOutfeedQueue ipu_pipeline_estimator.IPUPipelineEstimator
    ipu_pipeline_estimator.IPUPipelineEstimatorSpec ipu_run_config.IPURunConfig ipu_run_config.RunConfig loops.repeat
    math_ops.serialized_matmul nn_ops.gelu nn_ops.swish normalization_ops.group_norm normalization_ops.layer_norm
    ops.pipelining_ops.pipeline optimizers.GradientAccumulationOptimizerV2 optimizers.MapGradientOptimizer
    optimizers.GradientAccumulationReductionMethod optimizers.sharded_optimizer.ShardedOptimizer outlined_function
    pipelining_ops.OptimizerFunctionOutput pipelining_ops.PipelineSchedule pipelining_ops.PipelineStageOptions
    pipelining_ops.RecomputationMode pipelining_ops._ALL_DEVICES pipelining_ops.pipeline rand_ops.dropout
    pipelining_ops.recomputation_checkpoint scopes.ipu_scope scopes.ipu_shard sharding.propagate_sharding
    utils.DeviceConnectionType utils.SelectionOrder utils.configure_ipu_system utils.reset_ipu_seed
    utils.move_variable_initialization_to_cpu
"""


def patched_things():
    session = tf.Session.__base__
    functions = [tf.Graph.device, tf.Session.__init__, session.run, session.make_callable, builtins.__import__]
    return [*functions, list(sys.meta_path), dict(os.environ), "popdist" in sys.modules, tf.executing_eagerly()]


def test_every_name_that_clients_use_is_the_same_under_each_spelling(ipu):
    for path in USED.split():
        module, _, name = f"{VENDOR_PACKAGE}.{path}".rpartition(".")
        found = {}
        exec(
            f"from {module} import {name} as a; import {module} as m; from tensorflow.python import ipu\n"
            f"import tensorflow as tf; same = a is m.{name} is ipu.{path} is tf.python.ipu.{path}",
            found,
        )
        assert found["same"], path


@pytest.mark.parametrize(
    "source, kind, message",
    [
        ("from tensorflow.python.ipu import autoshard", ImportError, "ipu.autoshard is not supported"),
        ("import tensorflow.python.ipu.ops.slicing_ops", ImportError, "ipu.ops.slicing_ops is not supported"),
        ("from tensorflow.python.ipu.loops import repaet", ImportError, "is not supported.*Did you mean 'repeat'"),
        ("ipu.nn_ops.ctc_loss", AttributeError, "nn_ops.ctc_loss is not supported"),
    ],
)
def test_an_unknown_name_is_not_supported(ipu, source, kind, message):
    with pytest.raises(kind, match=message):
        exec(source, {"ipu": ipu})


def test_install_may_be_repeated_and_is_taken_back_whole():
    before = patched_things()
    try:
        assert ipu_compat.install(hardware_limits=False)
        package = importlib.import_module(VENDOR_PACKAGE)
        assert ipu_compat.install(ipus=4) and importlib.import_module(VENDOR_PACKAGE) is package
        assert not limits.enforced and package.utils.get_num_of_ipus_in_device("/device:IPU:0") == 4
        assert patched_things() != before and choose_backend() == ENGINE
    finally:
        ipu_compat.uninstall()
    assert patched_things() == before and limits.enforced
    with pytest.raises(ImportError):
        importlib.import_module(VENDOR_PACKAGE)


@pytest.mark.parametrize("ipus", [0, 2.0, "2", True])
def test_a_bad_number_of_ipus_installs_nothing(ipus):
    with pytest.raises(ValueError, match="ipus must be"):
        ipu_compat.install(ipus=ipus)
    assert VENDOR_PACKAGE not in sys.modules


def test_graphcores_own_build_is_left_alone(tmp_path, monkeypatch, caplog):
    (tmp_path / "ipu").mkdir()
    (tmp_path / "ipu" / "__init__.py").touch()
    parent = importlib.import_module("tensorflow.python")
    monkeypatch.setattr(parent, "__path__", [*parent.__path__, str(tmp_path)])
    before = patched_things()
    assert ipu_compat.install(hardware_limits=False) is False
    assert patched_things() == before and limits.enforced and VENDOR_PACKAGE not in sys.modules
    assert "have no effect" in caplog.text


def test_the_table_in_the_docs_is_current():
    page = (Path(__file__).resolve().parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
    assert page[page.index("| Module |") :] == symbol_table(), "Paste the output of: python -m ipu_compat.table"
