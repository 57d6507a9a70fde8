"""Every difference between the three versions of Keras, and every use of their private names."""

import sys
from typing import Any

from pipestages.compose.keras.versions.current import Keras, Node, TfKeras
from pipestages.compose.keras.versions.legacy import Keras1
from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1

__all__ = ["Keras", "Node", "keras_of"]


def keras_of(layer: Any) -> Keras:
    """The version of Keras that a layer or model comes from."""
    for module in (kind.__module__ for kind in type(layer).__mro__):
        if module.startswith("tensorflow.python.keras.") and IS_TF1:
            return Keras1()
        if module.startswith(("keras.", "tf_keras.", "tensorflow.python.keras.")):
            package = module.partition(".")[0]
            version = sys.modules[package].__version__
            if not module.startswith(package + ".src."):
                raise UserError(
                    f"This model is of {package} {version}. pipestages takes models of Keras 2.13 or later, of "
                    "tf-keras, and of TensorFlow 1.15."
                )
            return (TfKeras if version.startswith("2.") else Keras)(package)
    raise UserError(f"Expected a Keras model, or a list of lists of Keras layers, but found {type(layer).__name__}.")
