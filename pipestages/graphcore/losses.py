"""On IPUs each stage has its own collections, so a sum of the collected losses would lack those of earlier stages."""

from typing import Any, Dict

from pipestages.core.spec import StageFunction
from pipestages.errors import UserError
from pipestages.tfcompat import is_tensor, nest, tf

_KEYS = (tf.GraphKeys.LOSSES, tf.GraphKeys.REGULARIZATION_LOSSES)


class LeftLosses:
    """Notes the losses that a stage leaves unused in a collection, and refuses a later function that looks there."""

    def __init__(self) -> None:
        self._left_by: Dict[str, str] = {}

    def watched(self, title: str, function: StageFunction) -> StageFunction:
        def watched(*arguments: Any, **keywords: Any) -> Any:
            # A zero takes the place of what is missing. If anything is computed from it, the function has looked.
            zeros = {key: tf.constant(0.0, name="left_losses") for key, by in self._left_by.items() if by != title}
            counts = {key: len(tf.get_collection(key)) for key in _KEYS}
            for key, zero in zeros.items():
                tf.add_to_collection(key, zero)
            outputs = function(*arguments, **keywords)
            for key in _KEYS:
                if key in zeros:
                    self._withdraw(zeros[key], key, title, outputs)
                if not all(_is_used(entry, outputs) for entry in tf.get_collection(key)[counts[key] :]):
                    self._left_by.setdefault(key, title)
            return outputs

        return watched

    def _withdraw(self, zero: tf.Tensor, key: str, title: str, outputs: Any) -> None:
        if _is_used(zero, outputs):
            raise UserError(
                f"In {title}: the collection {key!r} is read, but on IPUs it lacks what {self._left_by[key]} added. "
                "Take those losses out of the collection there, and return their sum from stage to stage."
            )
        entries = tf.get_collection_ref(key)
        entries[:] = [entry for entry in entries if entry is not zero]


def _is_used(entry: Any, outputs: Any) -> bool:
    """Newer TensorFlow collects a regularizer as a recipe, which does not show whether it was used."""
    is_recipe = not is_tensor(entry) or not hasattr(type(entry), "consumers")
    return not is_recipe and (bool(entry.consumers()) or any(entry is output for output in nest.flatten(outputs)))
