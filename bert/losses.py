"""What follows the last layer: each task's loss when training, and its rows of results otherwise."""

from typing import Any, Callable, Dict, List, Optional, Tuple

from bert.architecture import formulas
from bert.architecture.ops import shape_of, width_of
from bert.keys import GLUE, PRETRAINING, SQUAD
from pipestages.run import Config, Mode
from pipestages.tfcompat import tf

Values = Dict[str, Any]
Head = Optional[Callable[..., Values]]
_ACCURACIES = ("mlm_acc", "nsp_acc")


def head_and_outputs(config: Config, mode: Mode) -> Tuple[Head, List[str]]:
    """The function that ends the last stage, and the names of what is outfed."""
    head, outputs = _HEADS[config["task"]][mode]
    if mode is Mode.TRAIN and config["disable_acc"]:
        outputs = [name for name in outputs if name not in _ACCURACIES]
    return head, outputs


def _pretraining_rows(
    mlm_logits: tf.Tensor,
    nsp_logits: tf.Tensor,
    masked_lm_ids: tf.Tensor,
    masked_lm_weights: tf.Tensor,
    next_sentence_labels: tf.Tensor,
) -> Values:
    """Sums for each example, from which the means over any set of examples follow."""

    def weighted_sum(per_token: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.reshape(per_token, shape_of(masked_lm_weights)) * masked_lm_weights, axis=1)

    words = tf.reshape(masked_lm_ids, [-1])
    word_losses = tf.custom_gradient(lambda logits: formulas.cross_entropy(logits, words))
    return {
        "mlm_loss_sum": weighted_sum(word_losses(tf.cast(mlm_logits, tf.float32))),
        "mlm_correct": weighted_sum(_correct(mlm_logits, masked_lm_ids)),
        "mlm_weight": tf.reduce_sum(masked_lm_weights, axis=1),
        "nsp_loss": _cross_entropy(nsp_logits, next_sentence_labels),
        "nsp_correct": _correct(nsp_logits, next_sentence_labels),
    }


def _pretraining_loss(
    mlm_logits: tf.Tensor,
    nsp_logits: tf.Tensor,
    masked_lm_ids: tf.Tensor,
    masked_lm_weights: tf.Tensor,
    next_sentence_labels: tf.Tensor,
) -> Values:
    rows = _pretraining_rows(mlm_logits, nsp_logits, masked_lm_ids, masked_lm_weights, next_sentence_labels)
    weight = tf.reduce_sum(rows["mlm_weight"]) + 1e-5
    mlm_loss, nsp_loss = tf.reduce_sum(rows["mlm_loss_sum"]) / weight, tf.reduce_mean(rows["nsp_loss"])
    return {
        "loss": mlm_loss + nsp_loss,
        "mlm_loss": mlm_loss,
        "nsp_loss": nsp_loss,
        "mlm_acc": tf.reduce_sum(rows["mlm_correct"]) / weight,
        "nsp_acc": tf.reduce_mean(rows["nsp_correct"]),
    }


def _pretraining_predictions(mlm_logits: tf.Tensor, nsp_logits: tf.Tensor) -> Values:
    best = tf.argmax(mlm_logits, axis=1, output_type=tf.int32)
    return {"mlm_predictions": tf.reshape(best, [shape_of(nsp_logits)[0], -1])}


def _span_loss(
    start_logits: tf.Tensor, end_logits: tf.Tensor, start_positions: tf.Tensor, end_positions: tf.Tensor
) -> Values:
    both = _cross_entropy(start_logits, start_positions) + _cross_entropy(end_logits, end_positions)
    return {"loss": tf.reduce_mean(both) / 2}


def _label_rows(logits: tf.Tensor, label_ids: tf.Tensor) -> Values:
    if width_of(logits) == 1:
        return {"loss": tf.square(logits[:, 0] - tf.reshape(label_ids, [-1]))}
    return {"loss": _cross_entropy(logits, label_ids)}


def _label_loss(logits: tf.Tensor, label_ids: tf.Tensor) -> Values:
    return {"loss": tf.reduce_mean(_label_rows(logits, label_ids)["loss"])}


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    logits = tf.cast(logits, tf.float32)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tf.reshape(labels, [-1]), logits=logits)


def _correct(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    best = tf.argmax(logits, axis=1, output_type=tf.int32)
    return tf.cast(tf.equal(best, tf.cast(tf.reshape(labels, [-1]), tf.int32)), tf.float32)


_HEADS: Dict[str, Dict[Mode, Tuple[Head, List[str]]]] = {
    PRETRAINING: {
        Mode.TRAIN: (_pretraining_loss, ["loss", "mlm_loss", "nsp_loss", "mlm_acc", "nsp_acc"]),
        Mode.EVAL: (_pretraining_rows, ["mlm_loss_sum", "mlm_correct", "mlm_weight", "nsp_loss", "nsp_correct"]),
        Mode.PREDICT: (_pretraining_predictions, ["mlm_predictions", "nsp_logits"]),
    },
    SQUAD: {
        Mode.TRAIN: (_span_loss, ["loss"]),
        Mode.EVAL: (None, ["start_logits", "end_logits"]),
        Mode.PREDICT: (None, ["start_logits", "end_logits"]),
    },
    GLUE: {
        Mode.TRAIN: (_label_loss, ["loss"]),
        Mode.EVAL: (_label_rows, ["loss", "logits"]),
        Mode.PREDICT: (None, ["logits"]),
    },
}
