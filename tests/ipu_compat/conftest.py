import importlib

import pytest

import ipu_compat
from pipestages.tfcompat import tf


@pytest.fixture
def ipu():
    """`tensorflow.python.ipu`, in a fresh graph. Nothing of it outlives the test."""
    with ipu_compat.installed(), tf.Graph().as_default():
        yield importlib.import_module("tensorflow.python.ipu")
