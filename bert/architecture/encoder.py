"""BERT's encoder layer (Devlin et al., arXiv 1810.04805)."""

import math
from typing import List, Optional

from bert.architecture.ops import Ops, rows_at, shape_of, width_of
from pipestages.tfcompat import tf


def bert_layer(ops: Ops, x: tf.Tensor, mask: tf.Tensor, places: Optional[tf.Tensor] = None) -> tf.Tensor:
    """Attention, then feed-forward, each followed by a norm.

    Args:
        mask: [batch, length], with 1 for tokens and 0 for padding.
        places: [batch, count]. Only these tokens get a result; the others serve only as keys and values.
    """
    config = ops.config
    with tf.variable_scope("attention"):
        attended = ops.dropout(attention(ops, x, mask, places))
        x = ops.layer_norm(rows_at(x, mask, places) + attended, "output/LayerNorm")
    y = ops.dense(intermediate(ops, x), config.hidden_size, "output/dense")
    return ops.layer_norm(x + ops.dropout(y), "output/LayerNorm")


def intermediate(ops: Ops, x: tf.Tensor) -> tf.Tensor:
    """The widening half of a feed-forward block."""
    config = ops.config
    wide = ops.dense(x, config.intermediate_size, "intermediate/dense")
    return ops.activate(wide, config.feed_forward_act or config.hidden_act)


def attention(ops: Ops, x: tf.Tensor, mask: tf.Tensor, places: Optional[tf.Tensor] = None) -> tf.Tensor:
    """Multi-head self-attention with its output projection."""
    config = ops.config
    batch, length = shape_of(mask)
    heads = config.num_attention_heads
    head_size = config.hidden_size // heads

    def by_head(rows: tf.Tensor) -> List[tf.Tensor]:
        # With the projections outermost, taking them apart copies nothing.
        parts = tf.reshape(rows, [batch, -1, width_of(rows) // config.hidden_size, heads, head_size])
        return tf.unstack(tf.transpose(parts, [2, 0, 3, 1, 4]))

    query, key, value = (part for rows in _projections(ops, rows_at(x, mask, places), x) for part in by_head(rows))
    scores = tf.matmul(query * (1 / math.sqrt(head_size)), key, transpose_b=True)
    scores += tf.reshape((1 - mask) * config.attention_mask_value, [batch, 1, 1, length])
    weights = ops.dropout(tf.nn.softmax(scores), config.attention_probs_dropout_prob)
    context = tf.reshape(tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3]), [-1, config.hidden_size])
    return ops.dense(context, config.hidden_size, "output/dense", bias=config.use_attention_projection_bias)


def _projections(ops: Ops, asking: tf.Tensor, x: tf.Tensor) -> List[tf.Tensor]:
    """The queries of `asking`, then the keys and values of `x`. Those that share a matmul stay side by side."""
    width = ops.config.hidden_size
    if ops.config.use_qkv_split:
        kernels = [ops.weight(f"self/{name}/kernel", [width, width]) for name in ("query", "key", "value")]
    else:
        fused = ops.weight("self/kernel/qkv_weight", [width, 3 * width])
        kernels = [fused] if asking is x else tf.split(fused, [width, 2 * width], axis=1)
    products = [tf.matmul(rows, kernel) for rows, kernel in zip([asking, x, x], kernels)]
    if not ops.config.use_qkv_bias:
        return products
    # A key bias would add one number to all of a query's scores, which the softmax ignores.
    biases = [ops.zeros("self/query/bias", width), tf.zeros([width], ops.dtype), ops.zeros("self/value/bias", width)]
    biases = tf.split(tf.concat(biases, axis=0), [width_of(rows) for rows in products])
    return [tf.nn.bias_add(rows, bias) for rows, bias in zip(products, biases)]
