"""Brings tensors of every micro-batch out of the pipeline, whatever their shapes."""

from typing import List, Sequence

from pipestages.core.queues import OutfeedQueue
from pipestages.errors import UserError
from pipestages.tfcompat import tf


class Outputs:
    """Make it in a stage, and call `take` after the pipeline. A tensor whose shape varies travels flat, beside it."""

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        for tensor in tensors:
            if tensor.dtype in (tf.variant, tf.resource):
                raise UserError(f"{tensor.name} is of type {tensor.dtype.name}, which cannot leave a pipeline.")
        self._like, self._queue = tensors, OutfeedQueue()
        entries = [[t] if t.shape.is_fully_defined() else [tf.reshape(t, [-1]), tf.shape(t)] for t in tensors]
        self._queue.native.enqueue(entries, expects_padding=True)

    def take(self, replicas: int) -> None:
        self._entries = tf.nest.map_structure(_by_position if replicas > 1 else tf.identity, self._queue.dequeue())

    def at(self, position: tf.Tensor, indices: Sequence[int]) -> List[tf.Tensor]:
        """Some of the tensors of one micro-batch."""
        values = []
        for index in indices:
            value, *shape = (stack[position] for stack in self._entries[index])
            values.append(tf.reshape(value[: tf.reduce_prod(shape[0])], shape[0]) if shape else value)
            values[-1].set_shape(self._like[index].shape)
        return values

    def joined(self, index: int) -> tf.Tensor:
        """One of the tensors, of all micro-batches, along their first axis. Scalars get one."""
        (values, *shapes), shape = self._entries[index], self._like[index].shape
        if shape.rank == 0:
            return values
        if shapes:
            sizes = tf.reduce_prod(shapes[0], 1)
            rest = shapes[0][0, 1:]
            message = "The outputs of a step's micro-batches differ in more than their first axis. Pad the data alike:"
            with tf.control_dependencies([tf.Assert(tf.reduce_all(tf.equal(shapes[0][:, 1:], rest)), [message, rest])]):
                values = tf.boolean_mask(values, tf.sequence_mask(sizes, tf.shape(values)[1]))
        joined = tf.reshape(values, tf.concat([[-1], rest], 0) if shapes else [-1, *shape.as_list()[1:]])
        joined.set_shape(None if shape.rank is None else [None, *shape.as_list()[1:]])
        return joined


def _by_position(entries: tf.Tensor) -> tf.Tensor:
    """From [micro-batches, replicas, ...]."""
    shape = tf.shape(entries)
    merged = tf.reshape(entries, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))
    merged.set_shape([None, *entries.shape.as_list()[2:]])
    return merged
