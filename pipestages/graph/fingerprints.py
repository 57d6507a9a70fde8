"""Tells whether tensors on two devices have the same bits, without sending them."""

from typing import Sequence

from pipestages.graph.buckets import bytes_of
from pipestages.graph.device_names import host_of
from pipestages.tfcompat import tf


def fingerprints(tensors: Sequence[tf.Tensor], device: str) -> tf.Tensor:
    """64 bits for each of `tensors`, which are on `device` and have known shapes."""
    with tf.device(device):
        return tf.stack([_farmhash(one) if host_of(device) == device else checksum(one) for one in tensors])


def _farmhash(tensor: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(tf.reshape(tensor, [1, -1]))[0], tf.int64)


def checksum(tensor: tf.Tensor) -> tf.Tensor:
    """A hash from ops that a GPU has. TensorFlow's own would copy the tensor to the host."""
    flat = tf.reshape(tensor, [-1])
    lacking = -bytes_of(tensor) % 8 // tensor.dtype.size
    flat = tf.concat([flat, tf.zeros([lacking], flat.dtype)], 0) if lacking else flat
    words = tf.reshape(tf.bitcast(tf.reshape(flat, [-1, 8 // tensor.dtype.size]), tf.int64), [-1])
    # A product only carries bits upwards, so without this two flipped signs would cancel.
    mixed = tf.bitwise.bitwise_xor(words, tf.bitwise.bitwise_and(tf.bitwise.right_shift(words, 32), 0xFFFFFFFF))
    odd = tf.range(1, 2 * tf.size(words, out_type=tf.int64), 2, tf.int64)
    return tf.reduce_sum(mixed * odd)
