"""GroupBERT's encoder layer (Chelombiev et al., arXiv 2106.05822)."""

from typing import Optional

from bert.architecture.encoder import attention, intermediate
from bert.architecture.ops import Ops, rows_at, shape_of, swish
from pipestages.tfcompat import tf


def groupbert_layer(ops: Ops, x: tf.Tensor, mask: tf.Tensor, places: Optional[tf.Tensor] = None) -> tf.Tensor:
    """Four residual blocks, each with its norm in front. The arguments are those of `bert_layer`."""
    blocks = {
        "convolution": lambda y: _convolution(ops, y, mask),
        "feed_forward_1": lambda y: _feed_forward(ops, y),
        "attention": lambda y: attention(ops, y, mask, places),
        "feed_forward_2": lambda y: _feed_forward(ops, y),
    }
    for name, block in blocks.items():
        with tf.variable_scope(name):
            change = ops.dropout(block(ops.layer_norm(x, "prenorm/LayerNorm")))
            x = rows_at(x, mask, places if name == "attention" else None) + change
    return x


def _convolution(ops: Ops, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    config = ops.config
    width = config.hidden_size
    gated = ops.dense(x, width, "pre/glu/values/dense") * tf.sigmoid(ops.dense(x, width, "pre/glu/gates/dense"))
    gated *= tf.reshape(mask, [-1, 1])  # Or padding would leak into the tokens next to it.
    kernel = ops.glorot("dwconv/weight", [config.groupbert_conv_kernel_size, config.groupbert_conv_group_size, width])
    mixed = _grouped_convolution(tf.reshape(gated, shape_of(mask) + [width]), kernel)
    return ops.dense(swish(ops.layer_norm(mixed, "dwconv/LayerNorm")), width, "post/dense")


def _grouped_convolution(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolves [batch, length, width] along the length, with centred zero padding, into [batch * length, width].

    It is one batched matmul over the groups, because TensorFlow's own grouped convolution has no gradient on a plain
    CPU (1.15 aborts the process).
    """
    taps, group_size, width = kernel.shape.as_list()
    groups = width // group_size
    batch, length, _ = shape_of(x)
    by_group = tf.transpose(tf.reshape(x, [batch, length, groups, group_size]), [2, 0, 1, 3])
    padded = tf.pad(by_group, [[0, 0], [0, 0], [(taps - 1) // 2, taps // 2], [0, 0]])
    windows = tf.concat([padded[:, :, tap : tap + length] for tap in range(taps)], axis=3)
    windows = tf.reshape(windows, [groups, -1, taps * group_size])
    kernels = tf.transpose(tf.reshape(kernel, [taps * group_size, groups, group_size]), [1, 0, 2])
    return tf.reshape(tf.transpose(tf.matmul(windows, kernels), [1, 0, 2]), [-1, width])


def _feed_forward(ops: Ops, x: tf.Tensor) -> tf.Tensor:
    config = ops.config
    width, groups = config.hidden_size, config.groupbert_ffn_output_groups
    kernel = ops.weight("output/dense/kernel", [config.intermediate_size // groups, width])
    blocks = zip(tf.split(intermediate(ops, x), groups, axis=1), tf.split(kernel, groups, axis=1))
    y = tf.concat([tf.matmul(inputs, columns) for inputs, columns in blocks], axis=1)
    y = tf.nn.bias_add(y, ops.weight("output/dense/bias", [width]))
    return ops.dense(y, width, "output/mixer/dense") if groups > 1 else y
