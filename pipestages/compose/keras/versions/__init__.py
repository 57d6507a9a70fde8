"""Every difference between the three versions of Keras, and every use of their private names."""

from typing import Any

from pipestages.compose.keras.versions.current import Keras, Node, TfKeras
from pipestages.compose.keras.versions.legacy import Keras1
from pipestages.errors import UserError

__all__ = ["Keras", "Node", "keras_of"]


def keras_of(layer: Any) -> Keras:
    """The version of Keras that a layer or model comes from."""
    for kind in type(layer).__mro__:
        for prefix, version in (("keras.src.", Keras), ("tf_keras.", TfKeras), ("tensorflow.python.keras.", Keras1)):
            if kind.__module__.startswith(prefix):
                return version()
    raise UserError(f"Expected a Keras model, or a list of lists of Keras layers, but found {type(layer).__name__}.")
