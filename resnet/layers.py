"""Convolution, pooling and the classifier, on NHWC tensors. Weights are float32 whatever the activations are."""

import zlib
from typing import Any, Callable, Sequence

from pipestages.tfcompat import tf


def variable(name: str, shape: Sequence[int], initializer: Any) -> tf.Tensor:
    """The variable all/`name`, made on first use."""
    with tf.variable_scope("all", reuse=tf.AUTO_REUSE, auxiliary_name_scope=False):
        return tf.get_variable(name, shape, tf.float32, initializer, use_resource=True)


def channels_of(x: tf.Tensor) -> int:
    return int(x.shape[-1])


class Layers:
    """The layers that have random initial weights or that pad.

    The initializers are Graphcore's: a truncated normal of variance 1 / fan-in, and Glorot's for the classifier.
    With `symmetric`, a strided layer pads both sides alike. Otherwise it pads as SAME does: more after than before.
    """

    def __init__(self, seed: int, symmetric: bool) -> None:
        self._seed = seed
        self._symmetric = symmetric

    def convolution(self, x: tf.Tensor, name: str, size: int, channels: int, stride: int = 1) -> tf.Tensor:
        kernel = self._weight(name, [size, size, channels_of(x), channels], tf.variance_scaling_initializer)
        padding = "SAME"
        if self._symmetric and stride > 1 and size > 1:
            x, padding = _pad(x, size // 2), "VALID"
        return tf.nn.conv2d(x, tf.cast(kernel, x.dtype), [1, stride, stride, 1], padding)

    def max_pool(self, x: tf.Tensor) -> tf.Tensor:
        """3 x 3 with stride 2. It follows a ReLU, so padding with zeros changes no maximum."""
        if self._symmetric:
            return tf.nn.max_pool2d(_pad(x, 1), 3, 2, "VALID")
        return tf.nn.max_pool2d(x, 3, 2, "SAME")

    def dense(self, x: tf.Tensor, name: str, units: int) -> tf.Tensor:
        weight = self._weight(name, [channels_of(x), units], tf.glorot_uniform_initializer)
        bias = variable(f"{name}/bias", [units], tf.zeros_initializer())
        return tf.nn.bias_add(tf.matmul(x, tf.cast(weight, x.dtype)), tf.cast(bias, x.dtype))

    def _weight(self, name: str, shape: Sequence[int], initializer: Callable[..., Any]) -> tf.Tensor:
        # TensorFlow's own op seeds count the ops made so far, so they would change with the cuts.
        seed = zlib.crc32(f"{self._seed}/{name}".encode()) >> 1
        return variable(f"{name}/weight", shape, initializer(seed=seed))


def weightless_shortcut(x: tf.Tensor, channels: int, stride: int) -> tf.Tensor:
    """Subsamples, then appends channels of zeros."""
    if stride > 1:
        # The same as x[:, ::stride, ::stride], whose CPU kernels are many times slower.
        x = tf.nn.avg_pool2d(x, 1, stride, "VALID")
    missing = channels - channels_of(x)
    return tf.pad(x, [[0, 0], [0, 0], [0, 0], [0, missing]]) if missing else x


def _pad(x: tf.Tensor, margin: int) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [margin, margin], [margin, margin], [0, 0]])
