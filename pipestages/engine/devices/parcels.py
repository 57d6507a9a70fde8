"""Joins the small tensors of a transfer into one, since TensorFlow sends each tensor with a request of its own."""

from typing import List, Sequence

from pipestages.graph import costs
from pipestages.tfcompat import tf

_LARGEST = 1 << 20  # bytes; beyond this, copying a tensor in and out costs more than its request


class Parcel:
    """For tensors of the types and shapes of `like`."""

    def __init__(self, like: Sequence[tf.Tensor]) -> None:
        joined = [place for place, tensor in enumerate(like) if _is_small(tensor)]
        self._like, self._joined = like, joined if len(joined) > 1 else []

    def wrap(self, tensors: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """The tensors that travel alone, and then the bytes of the others."""
        alone = [tensor for place, tensor in enumerate(tensors) if place not in self._joined]
        parts = [_to_bytes(tensors[place]) for place in self._joined]
        return alone + ([tf.concat(parts, 0)] if parts else [])

    def unwrap(self, wrapped: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """The inverse of `wrap`."""
        if not self._joined:
            return list(wrapped)
        *tensors, joined = wrapped
        parts = tf.split(joined, [costs.size(self._like[place]) for place in self._joined])
        for place, part in zip(self._joined, parts):
            tensors.insert(place, _from_bytes(part, self._like[place]))
        return tensors


def _is_small(tensor: tf.Tensor) -> bool:
    is_plain = tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype == tf.bool
    return is_plain and tensor.shape.is_fully_defined() and 0 < costs.size(tensor) <= _LARGEST


def _to_bytes(tensor: tf.Tensor) -> tf.Tensor:
    convert = tf.cast if tensor.dtype == tf.bool else tf.bitcast
    return tf.reshape(convert(tensor, tf.uint8), [-1])


def _from_bytes(part: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    convert = tf.cast if like.dtype == tf.bool else tf.bitcast
    within = [like.dtype.size] if like.dtype.size > 1 else []
    return convert(tf.reshape(part, like.shape.as_list() + within), like.dtype)
