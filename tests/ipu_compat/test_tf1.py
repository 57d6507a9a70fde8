"""What TensorFlow 1 scripts assume. On TensorFlow 1.15 the same tests show that the assumptions are right."""

import builtins
import importlib.util
import os
import sys

import numpy as np
import pytest

import estimators
import ipu_compat
from pipestages.tfcompat import IS_TF1, tf
from tests.ipu_compat.programs import execute, needs_keras

only_on_tf2 = pytest.mark.skipif(IS_TF1, reason="TensorFlow 1 needs no help")


@needs_keras
def test_a_script_gets_version_1_under_every_spelling(ipu):
    script = execute("""
        import tensorflow as tf
        import tensorflow.compat.v1 as v1
        import tensorflow.python.ipu.scopes as scopes
        from tensorflow import keras
        from tensorflow.compat.v1 import layers
        from tensorflow.keras.layers import Dense
        from tensorflow.python.framework import ops
        from tensorflow.python.ops import control_flow_ops

        x = tf.placeholder(tf.float32, [None, 3])
        with v1.variable_scope("net"):
            y = layers.batch_normalization(tf.layers.dense(x, 2), training=True)
        y = Dense(1, name="head")(y)
        cell = tf.nn.rnn_cell.GRUCell(2)
        answers = [x.shape[1].value, isinstance(x, ops.Tensor), keras.layers.Dense is Dense, tf.compat.as_str(b"a")]
        chosen = control_flow_ops.cond(tf.constant(True), lambda: 1, lambda: 2)
    """)
    assert script["answers"] == [3, True, True, "a"] and script["scopes"] is ipu.scopes
    names = "net/dense/kernel net/dense/bias net/batch_normalization/gamma net/batch_normalization/beta head/kernel"
    assert [variable.op.name for variable in tf.trainable_variables()] == [*names.split(), "head/bias"]
    assert len(tf.get_collection(tf.GraphKeys.UPDATE_OPS)) == 2


@only_on_tf2
def test_libraries_keep_tensorflow_2(ipu):
    library = execute("import tensorflow as tf", "/env/site-packages/library/core.py", "library.core")
    assert library["tf"] is sys.modules["tensorflow"] and not hasattr(library["tf"], "placeholder")
    assert not hasattr(execute("import tensorflow.compat.v2 as tf")["tf"], "placeholder")
    with pytest.raises(ImportError, match="tensorflow.nothing"):
        execute("import tensorflow.nothing")


@only_on_tf2
def test_nothing_outlives_the_installation():
    def state():
        switches = [tf.executing_eagerly(), tf.resource_variables_enabled(), tf.control_flow_v2_enabled()]
        names = [
            hasattr(sys.modules["tensorflow"], "contrib"),
            "tensorflow.contrib" in sys.modules,
            "float" in vars(np),
        ]
        return [*switches, *names, type(tf.TensorShape([1])[0]), builtins.__import__]

    before, environment = state(), dict(os.environ)
    with ipu_compat.installed():
        assert tf.placeholder(tf.float32, []).graph is tf.get_default_graph()
        assert all(now != earlier for now, earlier in zip(state(), before))
        tf.reset_default_graph()
    assert state() == before and dict(os.environ) == environment
    assert tf.constant(2).numpy() == 2


@only_on_tf2
def test_missing_legacy_keras_is_named_when_it_is_used(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tf_keras" else find_spec(name))
    with ipu_compat.installed():
        execute("import tensorflow as tf; tf.nn.relu")
        for use in (
            "tf.layers.dense",
            "tf.keras.layers",
            "tf.nn.rnn_cell.GRUCell",
            "from tensorflow.keras import layers",
        ):
            with pytest.raises(ImportError, match=r"pip install 'pipestages\[compat\]'"):
                execute(f"import tensorflow as tf; {use}")


def test_init_scope_leaves_a_function_for_the_default_graph():
    """It led to eager mode, where an optimizer in a conditional then made its slots."""

    def outer_graph():
        with tf.init_scope():
            graphs.append(tf.constant(0).graph)

    graphs = []
    with ipu_compat.installed():
        tf.wrap_function(outer_graph, [])
        assert graphs == [tf.get_default_graph()]
        tf.reset_default_graph()


def test_the_modules_that_optimizers_import_are_where_they_were(ipu):
    script = execute("""
        from tensorflow.python.distribute import distribution_strategy_context
        from tensorflow.python.training.training_ops import resource_apply_adam
    """)
    assert not script["distribution_strategy_context"].has_strategy() and callable(script["resource_apply_adam"])


def test_contrib(ipu):
    script = execute("""
        import tensorflow as tf
        from tensorflow.contrib.compiler import xla

        layers = tf.contrib.layers
        values = [
            layers.xavier_initializer(seed=0)([100, 300]),
            layers.variance_scaling_initializer(seed=0)([100, 300]),
            layers.l2_regularizer(0.5)(tf.constant([2.0, 4.0])),
        ]
    """)
    with tf.Session() as session:
        uniform, normal, penalty = session.run(script["values"])
    assert uniform.max() == pytest.approx((6 / 400) ** 0.5, rel=1e-3)
    assert normal.max() == pytest.approx(2 * (1.3 * 2 / 100) ** 0.5, rel=1e-3)
    assert penalty == 5 and callable(script["xla"].compile)


@only_on_tf2
def test_an_unknown_part_of_contrib_is_not_supported(ipu):
    with pytest.raises(ImportError, match="tensorflow.contrib.slim is not supported"):
        execute("from tensorflow.contrib import slim")


def test_estimator_specs_and_train_and_evaluate(ipu, tmp_path):
    estimator = execute("import tensorflow.compat.v1 as tf")["tf"].estimator
    spec = estimator.EstimatorSpec(estimator.ModeKeys.EVAL, loss=tf.constant(1.0))
    assert (spec.mode, spec.eval_metric_ops, spec.evaluation_hooks) == ("eval", {}, ())
    with pytest.raises(ValueError, match="Missing train_op"):
        estimator.EstimatorSpec(estimator.ModeKeys.TRAIN, loss=spec.loss)

    def input_fn():
        return tf.data.Dataset.from_tensors((1.0, 0.0)).repeat()

    stages = [lambda x: x * tf.get_variable("w", initializer=4.0)]
    model_fn = estimators.make_model_fn(stages, tf.subtract, tf.train.GradientDescentOptimizer, 1.0, 1)
    model = estimators.IPUPipelineEstimator(model_fn, tmp_path, estimators.RunConfig())
    specs = estimator.TrainSpec(input_fn, max_steps=3), estimator.EvalSpec(input_fn, steps=1)
    assert estimator.train_and_evaluate(model, *specs)[0] == {"loss": 1, "global_step": 3}
