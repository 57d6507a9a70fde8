"""BERT's encoder layer (Devlin et al., arXiv 1810.04805)."""

import math
from typing import List

from bert.ops import Ops, shape_of
from pipestages.tfcompat import tf


def bert_layer(ops: Ops, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Attention, then feed-forward, each followed by a norm. `mask` is [batch, length]: 1 for tokens, 0 for padding."""
    config = ops.config
    with tf.variable_scope("attention"):
        x = ops.layer_norm(x + ops.dropout(attention(ops, x, mask)), "output/LayerNorm")
    y = ops.dense(intermediate(ops, x), config.hidden_size, "output/dense")
    return ops.layer_norm(x + ops.dropout(y), "output/LayerNorm")


def intermediate(ops: Ops, x: tf.Tensor) -> tf.Tensor:
    """The widening half of a feed-forward block."""
    config = ops.config
    wide = ops.dense(x, config.intermediate_size, "intermediate/dense")
    return ops.activate(wide, config.feed_forward_act or config.hidden_act)


def attention(ops: Ops, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Multi-head self-attention with its output projection."""
    config = ops.config
    batch, length = shape_of(mask)
    heads = config.num_attention_heads
    head_size = config.hidden_size // heads

    def by_head(rows: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.reshape(rows, [batch, length, heads, head_size]), [0, 2, 1, 3])

    query, key, value = _query_key_value(ops, x)
    scores = tf.matmul(by_head(query * (1 / math.sqrt(head_size))), by_head(key), transpose_b=True)
    scores += tf.reshape((1 - mask) * config.attention_mask_value, [batch, 1, 1, length])
    weights = ops.dropout(tf.nn.softmax(scores), config.attention_probs_dropout_prob)
    context = tf.transpose(tf.matmul(weights, by_head(value)), [0, 2, 1, 3])
    context = tf.reshape(context, [-1, config.hidden_size])
    return ops.dense(context, config.hidden_size, "output/dense", bias=config.use_attention_projection_bias)


def _query_key_value(ops: Ops, x: tf.Tensor) -> List[tf.Tensor]:
    width = ops.config.hidden_size
    if ops.config.use_qkv_split:
        query, key, value = (ops.dense(x, width, f"self/{name}", bias=False) for name in ("query", "key", "value"))
    else:
        query, key, value = tf.split(tf.matmul(x, ops.weight("self/kernel/qkv_weight", [width, 3 * width])), 3, axis=1)
    if ops.config.use_qkv_bias:
        # A key bias would add one number to all of a query's scores, which the softmax ignores.
        query = tf.nn.bias_add(query, ops.zeros("self/query/bias", width))
        value = tf.nn.bias_add(value, ops.zeros("self/value/bias", width))
    return [query, key, value]
