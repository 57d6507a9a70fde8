"""GELU, normalisation and cross-entropy, each with its gradient worked out by hand.

TensorFlow differentiates op by op, which takes more passes over these large tensors and stashes more of them. A formula
returns its value and its gradient function, as `tf.custom_gradient` takes them.
"""

import math
from typing import Callable, Tuple

from pipestages.tfcompat import tf

Result = Tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]


def gelu(x: tf.Tensor) -> Result:
    """x times the normal distribution function. The slope is taken at once, so that it alone is stashed."""
    scaled = x * math.sqrt(0.5)
    cdf = 0.5 + 0.5 * tf.erf(scaled)
    slope = cdf + x * tf.exp(-0.5 * math.log(2 * math.pi) - tf.square(scaled))
    return x * cdf, lambda gradient: gradient * slope


def fusable_gelu(x: tf.Tensor) -> tf.Tensor:
    """The value alone, in the very form that TensorFlow folds into the matrix product before it."""
    return (0.5 * x) * (tf.erf(x * math.sqrt(0.5)) + 1.0)


def approximate_gelu(x: tf.Tensor) -> Result:
    """x/2 (1 + tanh(u)), computed as x sigmoid(2u)."""
    scale = 2 * math.sqrt(2 / math.pi)
    bend = scale * 0.044715 * tf.square(x)
    cdf = tf.sigmoid(x * (scale + bend))
    # The sigmoid's own slope comes first: it is zero wherever x cubed would overflow float16.
    slope = cdf + tf.raw_ops.SigmoidGrad(y=cdf, dy=x) * (scale + 3 * bend)
    return x * cdf, lambda gradient: gradient * slope


def normalise(x: tf.Tensor, epsilon: float) -> Result:
    """Gives each row a mean of 0 and a variance of 1."""
    centred = x - _row_mean(x)
    scale = tf.rsqrt(_row_mean(tf.square(centred)) + epsilon)
    normal = centred * scale
    return normal, lambda gradient: (gradient - _row_mean(gradient) - normal * _row_mean(gradient * normal)) * scale


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> Result:
    """One loss for each row. Over a vocabulary this takes under half the time of TensorFlow's own op on a CPU."""
    places = tf.stack([tf.range(tf.size(labels, out_type=labels.dtype)), labels], axis=1)
    shifted = logits - tf.reduce_max(logits, axis=1, keepdims=True)
    odds = tf.exp(shifted)
    total = tf.reduce_sum(odds, axis=1)
    loss = tf.log(total) - tf.gather_nd(shifted, places)
    return loss, lambda gradient: tf.tensor_scatter_nd_sub(odds * (gradient / total)[:, None], places, gradient)


def _row_mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, axis=-1, keepdims=True)
