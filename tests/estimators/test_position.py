"""Training carries on in its dataset, however it was stopped."""

import pytest

from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.estimators.helpers import make


class Preempted(Exception):
    pass


class Preemption(tf.train.SessionRunHook):
    """Ends the job before its second run, without a last save."""

    runs = 0

    def before_run(self, run_context):
        self.runs += 1
        if self.runs == 2:
            raise Preempted


def train(folder, input_fn, replicas=1, preempted=False, **length):
    """What a new estimator on the folder trains on, in order."""
    seen = []

    def first(number):
        noted = tf.numpy_function(lambda value: seen.append(int(value)) or value, [number], tf.int64)
        return tf.cast(tf.ensure_shape(noted, []), tf.float32) * tf.get_variable("a", initializer=1.0)

    stages = [first, tf.identity]
    estimator = make(folder, replicas=replicas, config={"save_checkpoints_steps": 4}, computational_stages=stages)
    if preempted:
        with pytest.raises(Preempted):
            estimator.train(input_fn, [Preemption()], **length)
    else:
        estimator.train(input_fn, **length)
    return sorted(seen) if replicas > 1 else seen


def numbers(count):
    return lambda: tf.data.Dataset.range(count)


def test_a_preempted_job_trains_on_what_an_unbroken_one_would(tmp_path):
    assert train(tmp_path, numbers(10), preempted=True, max_steps=100) == [0, 1, 2, 3]
    assert train(tmp_path, numbers(10), preempted=True, max_steps=100) == [4, 5, 6, 7]
    assert train(tmp_path, numbers(10), max_steps=100) == [8, 9]


@pytest.mark.thorough
def test_each_new_call_gets_all_of_a_finite_dataset_from_where_the_last_one_stopped(tmp_path):
    assert train(tmp_path, numbers(10), steps=8) == [0, 1, 2, 3, 4, 5, 6, 7]
    assert train(tmp_path, numbers(10), preempted=True, steps=8) == [8, 9, 0, 1]
    assert train(tmp_path, numbers(10), steps=4) == [2, 3, 4, 5]
    assert train(tmp_path, numbers(10), steps=12) == [6, 7, 8, 9, 0, 1, 2, 3, 4, 5]
    assert train(tmp_path, numbers(10), steps=8) == [0, 1, 2, 3, 4, 5, 6, 7]
    assert train(tmp_path, numbers(6), steps=4) == [0, 1, 2, 3]  # too short for the position
    assert train(tmp_path, numbers(6), steps=4) == [4, 5, 0, 1]


@pytest.mark.thorough
def test_data_that_ends_right_at_a_checkpoint_starts_from_the_top_again(tmp_path):
    for _ in range(2):
        assert train(tmp_path, numbers(4), steps=8) == [0, 1, 2, 3]


@pytest.mark.thorough
def test_replicas_and_an_input_fn_that_seeks_for_itself(tmp_path):
    def seeking(first_micro_batch):
        return tf.data.Dataset.range(1000 + first_micro_batch, 2000)

    assert train(tmp_path, numbers(99), replicas=2, steps=4) == list(range(8))
    assert train(tmp_path, seeking, steps=4) == [1008, 1009, 1010, 1011]
    assert train(tmp_path, numbers(99), steps=4) == [12, 13, 14, 15]


@pytest.mark.thorough
def test_a_damaged_position_is_named_and_a_checkpoint_without_one_starts_from_the_top(tmp_path):
    train(tmp_path, numbers(10), steps=4)
    (tmp_path / "model.ckpt-4.position.json").write_text("{")
    with pytest.raises(UserError, match=r"model.ckpt-4.position.json is damaged"):
        train(tmp_path, numbers(10), steps=4)
    (tmp_path / "model.ckpt-4.position.json").unlink()
    assert train(tmp_path, numbers(10), steps=4) == [0, 1, 2, 3]
