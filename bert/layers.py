"""The layers that the tokens of `pipeline_stages` stand for.

They are routed by name: a parameter picks a dataset field or an earlier result, and the returned dict adds to them.
"""

import functools
from typing import Any, Callable, Dict, List, Optional, Tuple

import pipestages as ps
from bert import layout
from bert.architecture.encoder import bert_layer
from bert.architecture.groupbert import groupbert_layer
from bert.architecture.ops import Ops, shape_of
from bert.keys import PRETRAINING, SQUAD
from bert.settings import label_count
from pipestages.compose import Layer
from pipestages.run import Config
from pipestages.tfcompat import tf

Values = Dict[str, Any]


class Layers:
    """The layers of one model, for training or for inference."""

    def __init__(self, config: Config, ops: Ops) -> None:
        self._config = config
        self._ops = ops
        self._table_blocks = layout.tokens_of(config["pipeline_stages"]).count("emb")
        self._last = config["num_hidden_layers"] - 1

    def in_order(self) -> List[Layer]:
        functions: Dict[str, List[Callable[..., Values]]] = {
            "emb": [functools.partial(self._words, block=block) for block in range(self._table_blocks)],
            "pos": [self._reordered_positions if self._config["static_mask"] else self._positions],
            "hid": [functools.partial(self._encoder, index=i) for i in range(self._last + 1)],
            "mlm": [functools.partial(self._word_logits, block=block) for block in range(self._table_blocks)],
            "nsp": [self._next_sentence_logits],
            "loc": [self._span_logits],
            "glu": [self._label_logits],
            "glu_reg": [self._label_logits],
        }
        task = self._config["task"]
        if task != SQUAD:  # The other heads read only a few tokens, which spares the last layer most of its work.
            functions["hid"][-1] = self._masked_encoder if task == PRETRAINING else self._summary_encoder
        stages = self._config["pipeline_stages"]
        pairs = zip(layout.tokens_of(layout.layer_names(stages)), layout.tokens_of(stages))
        return [Layer(name, functions[token].pop(0)) for name, token in pairs]

    def _words(
        self, input_ids: tf.Tensor, input_mask: tf.Tensor, words: Optional[tf.Tensor] = None, *, block: int
    ) -> Values:
        if self._config["trim_padding"]:
            places = tf.range(1, shape_of(input_mask)[1] + 1, dtype=input_mask.dtype)
            input_ids = input_ids[:, : tf.reduce_max(input_mask * places)]
        ids = tf.reshape(input_ids, [-1])
        found = tf.cast(tf.gather(self._word_table(), ids), self._ops.dtype)
        if self._table_blocks > 1:
            first, end = self._rows(block)
            found *= tf.cast((ids >= first) & (ids < end), found.dtype)[:, None]
        mask = _first_columns(input_mask, shape_of(input_ids)[1])
        return {"words": found if words is None else words + found, "mask": tf.cast(mask, self._ops.dtype)}

    def _positions(self, words: tf.Tensor, mask: tf.Tensor, segment_ids: tf.Tensor) -> Values:
        batch, length = shape_of(mask)
        positions = tf.cast(self._embeddings("position", "max_position_embeddings")[:length], words.dtype)
        summed = tf.reshape(words, [batch, length, self._config["hidden_size"]]) + positions
        return self._embedded(tf.reshape(summed, [-1, self._config["hidden_size"]]), mask, segment_ids)

    def _reordered_positions(
        self, words: tf.Tensor, mask: tf.Tensor, segment_ids: tf.Tensor, input_position: tf.Tensor
    ) -> Values:
        positions = self._look_up(self._embeddings("position", "max_position_embeddings"), input_position, mask)
        return self._embedded(words + positions, mask, segment_ids)

    def _embedded(self, summed: tf.Tensor, mask: tf.Tensor, segment_ids: tf.Tensor) -> Values:
        summed += self._look_up(self._embeddings("token_type", "type_vocab_size"), segment_ids, mask)
        return {"hidden": self._ops.dropout(self._ops.layer_norm(summed, "bert/embeddings/LayerNorm"))}

    def _encoder(self, hidden: tf.Tensor, mask: tf.Tensor, *, index: int) -> Values:
        return {"hidden": self._encoded(hidden, mask, index)}

    def _summary_encoder(self, hidden: tf.Tensor, mask: tf.Tensor) -> Values:
        return {"summary": self._encoded(hidden, mask, self._last, self._summary_places(mask))}

    def _masked_encoder(self, hidden: tf.Tensor, mask: tf.Tensor, masked_lm_positions: tf.Tensor) -> Values:
        ops, width = self._ops, self._config["hidden_size"]
        places = tf.concat([self._summary_places(mask), tf.cast(masked_lm_positions, tf.int32)], axis=1)
        states = tf.reshape(self._encoded(hidden, mask, self._last, places), shape_of(places) + [width])
        summary, masked = (tf.reshape(part, [-1, width]) for part in tf.split(states, [1, -1], axis=1))
        if ops.config.use_cls_layer:
            masked = ops.dense(masked, ops.config.hidden_size, "cls/predictions/transform/dense")
            masked = ops.layer_norm(ops.activate(masked, ops.config.hidden_act), "cls/predictions/transform/LayerNorm")
        return {"summary": summary, "masked": masked}

    def _encoded(self, hidden: tf.Tensor, mask: tf.Tensor, index: int, places: Optional[tf.Tensor] = None) -> tf.Tensor:
        """One encoder layer, for the tokens at `places` or for all. GroupBERT's last is followed by a norm."""
        ops, groupbert = self._ops, self._config["groupbert"]
        with tf.variable_scope(f"bert/encoder/layer_{index}"):
            hidden = (groupbert_layer if groupbert else bert_layer)(ops, hidden, mask, places)
        hidden = ps.recomputation_checkpoint(hidden) if ops.is_training else hidden
        return ops.layer_norm(hidden, "bert/encoder/LayerNorm") if groupbert and index == self._last else hidden

    def _summary_places(self, mask: tf.Tensor) -> tf.Tensor:
        """Where [CLS] is."""
        slot = self._config["max_predictions_per_seq"] if self._config["static_mask"] else 0
        return tf.fill([shape_of(mask)[0], 1], slot)

    def _word_logits(self, masked: tf.Tensor, mlm_logits: Optional[tf.Tensor] = None, *, block: int) -> Values:
        table = self._word_table()
        if self._table_blocks > 1:
            table = table[slice(*self._rows(block))]
        logits = tf.matmul(masked, tf.cast(table, masked.dtype), transpose_b=True)
        if mlm_logits is not None:
            logits = tf.concat([mlm_logits, logits], axis=1)
        if block == self._table_blocks - 1 and self._config["use_prediction_bias"]:
            logits = tf.nn.bias_add(logits, self._ops.zeros("cls/predictions/output_bias", self._config["vocab_size"]))
        return {"mlm_logits": logits}

    def _next_sentence_logits(self, summary: tf.Tensor) -> Values:
        return {"nsp_logits": self._ops.logits(self._pooled(summary), 2, "cls/seq_relationship/")}

    def _span_logits(self, hidden: tf.Tensor, mask: tf.Tensor) -> Values:
        logits = tf.reshape(self._ops.logits(hidden, 2, "cls/squad/"), shape_of(mask) + [2])
        return dict(zip(("start_logits", "end_logits"), (self._untrimmed(x, mask) for x in tf.unstack(logits, axis=2))))

    def _untrimmed(self, logits: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Rules out all padding, trimmed or not, so that a window's logits do not depend on its neighbours."""
        if not self._config["trim_padding"]:
            return logits
        batch, length = shape_of(mask)
        ruled_out = self._config["attention_mask_value"]
        logits = tf.where(mask > 0, logits, tf.fill([batch, length], ruled_out))
        logits = tf.pad(logits, [[0, 0], [0, self._config["seq_length"] - length]], constant_values=ruled_out)
        return tf.reshape(logits, [batch, self._config["seq_length"]])

    def _label_logits(self, summary: tf.Tensor) -> Values:
        pooled = self._ops.dropout(self._pooled(summary), self._config["glue_dropout_prob"])
        return {"logits": self._ops.logits(pooled, label_count(self._config))}

    def _pooled(self, summary: tf.Tensor) -> tf.Tensor:
        return tf.tanh(self._ops.dense(summary, self._config["hidden_size"], "bert/pooler/dense"))

    def _word_table(self) -> tf.Variable:
        return self._embeddings("word", "vocab_size")

    def _embeddings(self, kind: str, size_key: str) -> tf.Variable:
        shape = [self._config[size_key], self._config["hidden_size"]]
        return self._ops.table(f"bert/embeddings/{kind}_embeddings", shape)

    def _look_up(self, table: tf.Variable, ids: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        ids = _first_columns(ids, shape_of(mask)[1])
        return tf.cast(tf.gather(table, tf.reshape(ids, [-1])), self._ops.dtype)

    def _rows(self, block: int) -> Tuple[int, int]:
        size = self._config["vocab_size"]
        return block * size // self._table_blocks, (block + 1) * size // self._table_blocks


def _first_columns(matrix: tf.Tensor, count: Any) -> tf.Tensor:
    return matrix[:, :count] if tf.is_tensor(count) or count != matrix.shape.as_list()[1] else matrix
