import importlib

import pytest

from pipestages.tfcompat import IS_TF1, tf


@pytest.fixture(params=["tf.keras"] if IS_TF1 else ["keras", "tf_keras"])
def keras(request):
    if not IS_TF1:
        pytest.importorskip(request.param)
        yield importlib.import_module(request.param)
        return
    with tf.Graph().as_default():
        yield tf.keras


@pytest.fixture
def any_keras():
    """For what does not depend on the version."""
    if not IS_TF1:
        yield pytest.importorskip("keras")
        return
    with tf.Graph().as_default():
        yield tf.keras
