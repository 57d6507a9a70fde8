"""Graphcore's extensions of Keras, on Keras 2: `tf-keras`, or the `keras` of TensorFlow 2.13 to 2.15."""

import importlib
import importlib.util
from typing import Any

from ipu_compat.symbols import NotSupported
from pipestages.tfcompat import VERSION

PACKAGE = "keras" if VERSION < (2, 16) else "tf_keras"
if importlib.util.find_spec(PACKAGE) is None:
    raise NotSupported("A program for TensorFlow 2 needs Keras 2. Install it with: pip install 'pipestages[compat]'")
keras: Any = importlib.import_module(PACKAGE)


def inner(module: str) -> Any:
    """A module that Keras does not export."""
    return importlib.import_module(f"{PACKAGE}.src.{module}")
