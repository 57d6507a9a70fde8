"""Input streams that make resume exact and evaluation complete."""

from typing import Any

from pipestages.errors import UserError
from pipestages.run.model import Examples
from pipestages.tfcompat import tf

_ENDLESS = 2**62


def shuffled_indices(count: int, micro_batch_size: int, seed: int, start: int = 0) -> tf.data.Dataset:
    """An endless dataset of shuffled example indices, with one element `(indices, key)` for each micro-batch.

    `indices` (int64, `[micro_batch_size]`) walks through `range(count)` in a new order every epoch; a micro-batch may
    span two epochs. `key` (int64, `[2]`) is `[seed, the micro-batch's number]`, a seed for `tf.random.stateless_*`.
    Both depend on the arguments alone, which makes resume exact.

    Args:
        count: the number of examples.
        micro_batch_size: the indices in each element.
        seed: fixes the order of every epoch.
        start: the number of the first micro-batch, as `Model.train_data` gets it. Starting late costs nothing.
    """
    if count < 1:
        raise UserError("The training data holds no examples.")
    first_epoch, offset = divmod(start * micro_batch_size, count)

    def epoch_order(epoch: tf.Tensor) -> tf.data.Dataset:
        # Negative numbers keep these seeds apart from the micro-batches' keys. Integer draws are the same in every
        # TensorFlow version, and so is top_k, which breaks ties by position.
        draws = tf.random.stateless_uniform([count], _key(seed, -1 - epoch), 0, 2**31 - 1, tf.int32)
        order = tf.cast(tf.math.top_k(draws, count).indices, tf.int64)
        return tf.data.Dataset.from_tensor_slices(order[offset * tf.cast(tf.equal(epoch, first_epoch), tf.int64) :])

    indices = tf.data.Dataset.range(first_epoch, _ENDLESS).flat_map(epoch_order)
    keys = tf.data.Dataset.range(start, _ENDLESS).map(lambda number: _key(seed, number))
    return tf.data.Dataset.zip((indices.batch(micro_batch_size, drop_remainder=True), keys))


def padded_micro_batches(examples: Examples, micro_batch_size: int) -> tf.data.Dataset:
    """The examples in full micro-batches, followed by copies of the first without end.

    A dataset that does not hold `examples.count` examples is an error, since the count decides which rows are scored.
    """
    if examples.by_number:
        numbers = tf.data.Dataset.range(examples.count).concatenate(tf.data.Dataset.range(1).repeat())
        return examples.by_number(numbers.batch(micro_batch_size, drop_remainder=True), micro_batch_size)
    real = examples.dataset.map(lambda *example: (True, example))
    padding = examples.dataset.take(1).map(lambda *example: (False, example)).cache().repeat()
    complaint = f"[Bad data: the model's dataset does not hold {examples.count} examples, as it says]"

    def check(number: tf.Tensor, batch: Any) -> Any:
        is_real, example = batch
        positions = number * micro_batch_size + tf.range(micro_batch_size, dtype=tf.int64)
        agrees = tf.reduce_all(tf.equal(is_real, positions < examples.count))
        with tf.control_dependencies([tf.Assert(agrees, [complaint])]):
            example = tf.nest.map_structure(tf.identity, example)
        return example[0] if len(example) == 1 else example

    batches = real.concatenate(padding).batch(micro_batch_size, drop_remainder=True)
    return tf.data.Dataset.zip((tf.data.Dataset.range(_ENDLESS), batches)).map(check)


def _key(seed: int, number: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.constant(seed, tf.int64), number])
