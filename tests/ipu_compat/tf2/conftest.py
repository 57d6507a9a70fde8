import importlib.util
import types

import pytest

import ipu_compat
from pipestages.tfcompat import IS_TF1


@pytest.fixture
def vendor():
    """The modules as a TensorFlow 2 script gets them, in a strategy's scope. Nothing of it outlives the test."""
    if IS_TF1 or not any(map(importlib.util.find_spec, ["tf_keras", "tensorflow_estimator"])):
        pytest.skip("programs for TensorFlow 2 need TensorFlow 2 and Keras 2")
    with ipu_compat.installed(tensorflow=2):
        import keras
        import tensorflow as tf
        from ipu_tensorflow_addons import keras as addons
        from tensorflow.python import ipu

        def select(ipus, **settings):
            config = ipu.config.IPUConfig()
            config.from_dict({"auto_select_ipus": ipus, **settings})
            config.configure_ipu_system()

        strategy = ipu.ipu_strategy.IPUStrategy()
        with strategy.scope():
            yield types.SimpleNamespace(tf=tf, keras=keras, ipu=ipu, addons=addons, run=strategy.run, select=select)
