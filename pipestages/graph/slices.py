"""`Slices`: one way to cut tensors into nearly equal parts along an axis."""

from dataclasses import dataclass
from typing import List

import numpy as np

from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Slices:
    """`count` slices of an axis of this `length`. All have the same width, except that the last may be narrower.

    Collectives want equal parts, so a slice travels as a *row*: flat, and padded to the full width.
    """

    axis: int
    length: int
    count: int

    @property
    def width(self) -> int:
        return -(-self.length // self.count)

    @property
    def widths(self) -> List[int]:
        return [self.width] * (self.count - 1) + [self.length - self.width * (self.count - 1)]

    def shape(self, whole: tf.TensorShape, index: int) -> List[int]:
        return self._resized(whole, self.widths[index])

    def row_size(self, whole: tf.TensorShape) -> int:
        return whole.num_elements() // self.length * self.width

    def take(self, whole: tf.Tensor, index: int) -> tf.Tensor:
        begin = self._resized(tf.TensorShape([0] * whole.shape.rank), index * self.width)
        return tf.slice(whole, begin, self.shape(whole.shape, index))

    def to_rows(self, whole: tf.Tensor) -> tf.Tensor:
        """A matrix with the row of each slice."""
        blocks = tf.reshape(self._padded(whole, self.width * self.count), [self._before(whole.shape), self.count, -1])
        return tf.reshape(_swapped(blocks), [self.count, -1])

    def from_rows(self, rows: tf.Tensor, whole: tf.TensorShape) -> tf.Tensor:
        blocks = _swapped(tf.reshape(rows, [self.count, self._before(whole), -1]))
        return _trimmed(tf.reshape(blocks, self._resized(whole, self.width * self.count)), whole.as_list())

    def to_row(self, one: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self._padded(one, self.width), [-1])

    def from_row(self, row: tf.Tensor, whole: tf.TensorShape, index: int) -> tf.Tensor:
        return _trimmed(tf.reshape(row, self._resized(whole, self.width)), self.shape(whole, index))

    def _before(self, whole: tf.TensorShape) -> int:
        return int(np.prod(whole.as_list()[: self.axis]))

    def _resized(self, shape: tf.TensorShape, size: int) -> List[int]:
        return [size if axis == self.axis else old for axis, old in enumerate(shape.as_list())]

    def _padded(self, tensor: tf.Tensor, size: int) -> tf.Tensor:
        lacking = size - tensor.shape.as_list()[self.axis]
        if not lacking:
            return tensor
        return tf.concat([tensor, tf.zeros(self._resized(tensor.shape, lacking), tensor.dtype)], self.axis)


def _swapped(blocks: tf.Tensor) -> tf.Tensor:
    return tf.transpose(blocks, [1, 0, 2])  # which copies nothing if either axis has the size 1


def _trimmed(tensor: tf.Tensor, shape: List[int]) -> tf.Tensor:
    return tensor if tensor.shape.as_list() == shape else tf.slice(tensor, [0] * len(shape), shape)
