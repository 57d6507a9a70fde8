import numpy as np
import pytest

from pipestages.run import Examples
from pipestages.run.data import padded_micro_batches, shuffled_indices
from pipestages.tfcompat import tf


def take(make_dataset, count):
    with tf.Graph().as_default(), tf.Session() as session:
        iterator = tf.data.make_initializable_iterator(make_dataset().batch(count))
        session.run(iterator.initializer)
        return session.run(iterator.get_next())


def test_each_epoch_is_a_new_order_of_all_examples():
    epochs = take(lambda: shuffled_indices(10, 4, seed=1), 5)[0].reshape(2, 10)
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert list(epochs[0]) != list(epochs[1])
    assert list(take(lambda: shuffled_indices(10, 10, seed=2), 1)[0][0]) != list(epochs[0])


@pytest.mark.parametrize("count, size, start", [(10, 4, 3), (10, 5, 2), (3, 8, 1)])
def test_a_late_start_continues_the_same_stream(count, size, start):
    whole = take(lambda: shuffled_indices(count, size, 7), start + 6)
    late = take(lambda: shuffled_indices(count, size, 7, start), 6)
    for whole_part, late_part in zip(whole, late):
        np.testing.assert_array_equal(whole_part[start:], late_part)


def test_starting_a_trillion_micro_batches_in_skips_nothing_one_by_one():
    assert take(lambda: shuffled_indices(10, 4, 7, 10**12), 1)[1].tolist() == [[7, 10**12]]


def test_padding_keeps_the_order_and_the_structure():
    def examples():
        return Examples(tf.data.Dataset.from_tensor_slices(([5, 6, 7], {"y": [1, 2, 3]})), 3)

    x, rest = take(lambda: padded_micro_batches(examples(), 2), 3)
    assert x.tolist() == [[5, 6], [7, 5], [5, 5]]
    assert rest["y"].tolist() == [[1, 2], [3, 1], [1, 1]]


@pytest.mark.parametrize("claimed", [3, 4, 6])
def test_a_wrong_count_is_an_error(claimed):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"does not hold {claimed} examples"):
        take(lambda: padded_micro_batches(Examples(tf.data.Dataset.range(5), claimed), 2), claimed // 2 + 1)
