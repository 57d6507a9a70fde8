"""The training loss and the evaluation scores."""

from typing import Any, Dict, Mapping, Tuple

from pipestages.tfcompat import tf
from resnet.layers import channels_of
from resnet.settings import training_config


def calculate_loss(logits: tf.Tensor, label: tf.Tensor, opts: Mapping[str, Any]) -> Tuple[tf.Tensor, ...]:
    """The loss, the mean cross-entropy and the accuracy, which is a fraction.

    The loss is the cross-entropy plus any regularizers of the model. Weight decay is left to the optimizer.

    Args:
        logits: a row for each example.
        label: a class for each example or, after mixing, a row of class weights.
        opts: config keys. `label_smoothing` takes that much of the weight from the label and gives it to the other
            classes, or, if `smooth_over` is "all", to all classes, as Keras and PyTorch do.
    """
    config, logits, classes = training_config(opts), tf.cast(logits, tf.float32), channels_of(logits)
    smoothing = config["label_smoothing"]
    mixed = label.shape.ndims == 2
    if mixed or smoothing:
        weights = label if mixed else _one_hot(label, classes)
        floor = smoothing / (classes if config["smooth_over"] == "all" else classes - 1)
        losses = tf.nn.softmax_cross_entropy_with_logits_v2(weights * (1 - floor * classes) + floor, logits)
    else:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits)
    cross_entropy = tf.reduce_mean(losses)
    accuracy = tf.reduce_mean(_is_right(logits, tf.argmax(label, 1) if mixed else label))
    return tf.add_n([cross_entropy, *tf.losses.get_regularization_losses()]), cross_entropy, accuracy


def example_scores(logits: tf.Tensor, label: tf.Tensor) -> Dict[str, tf.Tensor]:
    """For each example its cross-entropy, unsmoothed, and whether its label comes first and among the first five."""
    classes = channels_of(logits)
    own = tf.reduce_sum(logits * tf.one_hot(label, classes), 1, keepdims=True)
    beaten = tf.reduce_sum(tf.cast(logits < own, tf.int32), 1)  # in_top_k would count a tie of all classes as right.
    return {
        "loss": tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits),
        "accuracy": _is_right(logits, label),
        "top5_accuracy": tf.cast(beaten >= classes - 5, tf.float32),
    }


def _one_hot(label: tf.Tensor, classes: int) -> tf.Tensor:
    """Like tf.one_hot, but a label out of range gives NaN, which stops the run, and not a silent row of zeros."""
    rows = tf.one_hot(label, classes)
    return rows / tf.reduce_sum(rows, 1, keepdims=True)


def _is_right(logits: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.equal(tf.argmax(logits, 1, output_type=tf.int32), tf.cast(label, tf.int32)), tf.float32)
