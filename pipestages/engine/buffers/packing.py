"""Reshapes entries into what a `BatchQueue` can stack and pad: tensors of known and, if their size varies, low rank."""

from typing import List, Optional, Sequence

from pipestages.graph.types import Shaped
from pipestages.tfcompat import tf

_MAX_PADDED_RANK = 3  # TensorFlow pads up to rank 4, and replicas may add an axis


class Packing:
    """Fixed trailing axes are merged into one. Where that is not enough, the tensor goes flat, beside its shape."""

    def __init__(self, like: Sequence[Shaped]) -> None:
        self.size = len(like)
        self._like = like
        self._kept = [_axes_to_keep(model.shape) for model in like]

    def specs(self, leading: Sequence[int] = ()) -> List[tf.TensorSpec]:
        pairs = [(_packed_shape(one.shape, kept), one.dtype.base_dtype) for one, kept in zip(self._like, self._kept)]
        pairs += [([None], tf.int32)] * self._kept.count(None)
        return [tf.TensorSpec(list(leading) + shape, dtype) for shape, dtype in pairs]

    def pack(self, tensors: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        values = []
        for tensor, model, kept in zip(tensors, self._like, self._kept):
            if kept is None:
                tensor = tf.reshape(tensor, [-1])
            elif kept < model.shape.rank:
                tensor = tf.reshape(
                    tensor, tf.concat([tf.shape(tensor)[:kept], [model.shape[kept:].num_elements()]], 0)
                )
            values.append(tensor)
        return values + [tf.shape(tensor) for tensor, kept in zip(tensors, self._kept) if kept is None]

    def unpack(self, packed: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """The inverse of `pack`, under any leading axes."""
        shapes, tensors = iter(packed[self.size :]), []
        for value, model, kept in zip(packed, self._like, self._kept):
            if kept is None or kept < model.shape.rank:
                last_axes = _common_shape(next(shapes)) if kept is None else model.shape[kept:].as_list()
                leading = value.shape[:-1]
                value = tf.reshape(value, tf.concat([tf.shape(value)[:-1], last_axes], 0))
                value.set_shape(leading.concatenate(model.shape if kept is None else last_axes))
            tensors.append(value)
        return tensors


def _axes_to_keep(shape: tf.TensorShape) -> Optional[int]:
    if shape.rank is None:
        return None
    if shape.rank <= _MAX_PADDED_RANK or shape.is_fully_defined():
        return shape.rank
    kept = 1 + max(axis for axis, size in enumerate(shape.as_list()) if size is None)
    return kept if kept < _MAX_PADDED_RANK else None


def _packed_shape(shape: tf.TensorShape, kept: Optional[int]) -> List[Optional[int]]:
    if kept is None:
        return [None]
    return shape[:kept].as_list() + ([shape[kept:].num_elements()] if kept < shape.rank else [])


def _common_shape(shapes: tf.Tensor) -> tf.Tensor:
    shape = tf.maximum(tf.reduce_max(shapes, axis=list(range(shapes.shape.rank - 1))), 0)
    message = "Outfeed entries differ in shape. They can be padded only if all but their first two axes are fixed."
    with tf.control_dependencies([tf.Assert(tf.reduce_all(tf.equal(shapes, shape)), [message])]):
        return tf.identity(shape)
