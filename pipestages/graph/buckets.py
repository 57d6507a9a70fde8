"""Groups many tensors into few of a limited size, so that each message is large and no buffer holds a whole model."""

from typing import Callable, Iterable, List, Sequence, TypeVar

from pipestages.graph.types import Shaped
from pipestages.tfcompat import tf

Item = TypeVar("Item")


def bytes_of(like: Shaped) -> int:
    """0 if the shape is not known."""
    return (like.shape.num_elements() or 0) * like.dtype.base_dtype.size


def buckets(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> List[List[Item]]:
    """`items` in consecutive parts of at most `limit`. A larger item is a part of its own."""
    parts: List[List[Item]] = []
    room = 0
    for item in items:
        if size_of(item) > room or not parts:
            parts.append([])
            room = limit
        parts[-1].append(item)
        room -= size_of(item)
    return parts


def pack(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """One vector of the elements of `tensors`, which have one dtype."""
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def unpack(packed: tf.Tensor, shapes: Sequence[tf.TensorShape]) -> List[tf.Tensor]:
    parts = tf.split(packed, [shape.num_elements() for shape in shapes]) if len(shapes) > 1 else [packed]
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes)]
