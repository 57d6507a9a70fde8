import collections
import threading

import numpy as np
import pytest

import pipestages as ps
from pipestages import tfcompat
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import nest, tf
from tests.engine.harness import counting, run_once, same, scalar, sgd, started

Pair = collections.namedtuple("Pair", "x y")


def as_lists(results):
    return nest.map_structure(lambda values: values.tolist(), results)


@pytest.mark.parametrize(
    "element, first",
    [
        (3.0, lambda rate, x: rate + x),
        ((1.0, 2.0), lambda rate, x, y: rate + x + y),
        (Pair(1.0, 2.0), lambda rate, a, b: rate + a + b),
        ({"y": 1.0, "x": 4.0}, lambda rate, x, y: rate + x - y),
        (({"y": 1.0, "x": 4.0},), lambda rate, x, y: rate + x - y),
        (({"x": 1.0}, 2.0), lambda rate, features, y: rate + features["x"] + y),
        ({"outer": {"x": 3.0}}, lambda rate, outer: rate + outer["x"]),
    ],
)
def test_elements_reach_the_first_stage_after_the_inputs(element, first):
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(element))
    assert as_lists(run_once([first], 1, infeed, inputs=[10.0])[0]) == [[13.0]]


@pytest.mark.parametrize("mapping", [[0, 1, 2], [0, 1, 0]])
def test_inference_keeps_order_and_structure(mapping):
    stages = [lambda x: x * 2, lambda x: (x, tf.cast(x, tf.int64)), lambda x, n: {"x": x, "n": [n, "text"]}]
    results, _ = run_once(stages, 50, counting(), repeat_count=2, device_mapping=mapping)
    assert as_lists(results) == {"x": list(range(0, 200, 2)), "n": [list(range(0, 200, 2)), [b"text"] * 100]}


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, [[7] * 4, [0, 1, 2, 3], [0, 1, 0, 0]]),
        ({"outfeed_mask": [True, False, True]}, [[0, 1, 2, 3]]),
        ({"outfeed_loss": True}, [0, 1, 0, 0]),
        ({"accumulate_outfeed": True}, [[14, 14], [1, 5], [1, 0]]),
        ({"accumulate_outfeed": True, "outfeed_loss": True}, [1, 0]),
    ],
)
def test_what_training_outfeeds(options, expected):
    rate = tf.placeholder(tf.float32)  # of unknown rank, as learning rates often are
    stages = [lambda rate, x: (rate, x, scalar() * x), same]
    results, _ = run_once(
        stages, 2, counting(), feed={rate: 7}, inputs=[rate], repeat_count=2, optimizer_function=sgd(), **options
    )
    assert as_lists(results) == expected


@pytest.mark.parametrize("dtype, expected", [(None, np.inf), (np.float32, 240000), (lambda tensor: tf.float32, 240000)])
def test_the_outfeed_accumulates_in_its_own_dtype(dtype, expected):
    stages = [lambda: tf.constant(30000, tf.float16), same]
    assert as_lists(run_once(stages, 8, accumulate_outfeed=True, accumulate_outfeed_dtype=dtype)[0]) == [[expected]]


def test_entries_pile_up_until_they_are_dequeued():
    infeed, outfeed = counting(), ps.OutfeedQueue()
    op = ps.pipeline([same, same], 2, infeed_queue=infeed, outfeed_queue=outfeed)
    with started(infeed) as session:
        session.run(op)
        session.run(op)
        assert [as_lists(session.run(outfeed.dequeue())) for _ in range(2)] == [[[0, 1, 2, 3]], [[]]]
        session.run(op)
        session.run([outfeed.deleter, infeed.deleter])
        assert as_lists(session.run(outfeed.dequeue())) == [[]]
        session.run(infeed.initializer)
        session.run(op)
        assert as_lists(session.run(outfeed.dequeue())) == [[0, 1]]


def test_mode_last_keeps_the_newest_entry():
    infeed, outfeed = counting(), ps.OutfeedQueue(ps.OutfeedMode.LAST)
    op = ps.pipeline([same, same], 3, repeat_count=2, infeed_queue=infeed, outfeed_queue=outfeed)
    with started(infeed) as session:
        session.run(op)
        assert session.run(outfeed.dequeue()) == [5]
        with pytest.raises(tf.errors.FailedPreconditionError, match="Trying to get the last value from an"):
            session.run(outfeed.dequeue())


def test_stages_and_the_optimizer_may_enqueue():
    in_stage, in_backward, in_update = queues = [ps.OutfeedQueue() for _ in range(3)]

    class Inspecting(OptimizerWrapper):
        def compute_gradients(self, loss):
            pairs = self.opt.compute_gradients(loss)
            in_backward.enqueue(pairs[0][0])
            return pairs

        def apply_gradients(self, pairs):
            in_update.enqueue({0: pairs[0][0], 1: pairs[0][1]})
            return self.opt.apply_gradients(pairs)

    def first(x):
        in_stage.enqueue((x, 1))
        return scalar() * x

    infeed, function = counting(), sgd(wrap=Inspecting)
    op = ps.pipeline(
        [first, lambda x: 2 * x],
        2,
        repeat_count=2,
        infeed_queue=infeed,
        optimizer_function=function,
        outfeed_mask=[True],
    )
    with started(infeed) as session:
        session.run(op)
        results = as_lists(session.run([queue.dequeue() for queue in queues]))
    assert results == [([0, 1, 2, 3], [1] * 4), [0, 2, 4, 6], {0: [2, 10], 1: [1, -1]}]


def test_a_short_last_micro_batch_is_padded_in_the_outfeed_and_says_so(caplog):
    infeed = ps.InfeedQueue(tf.data.Dataset.range(1, 6).batch(2))
    assert as_lists(run_once([same, same], 3, infeed)[0]) == [[[1, 2], [3, 4], [5, 0]]]
    assert "padded with zeros" in caplog.text


def test_runs_from_two_threads_take_turns():
    infeed, outfeed = counting(), ps.OutfeedQueue()
    op = ps.pipeline(
        [lambda x: scalar() * x, same], 50, infeed_queue=infeed, outfeed_queue=outfeed, optimizer_function=sgd()
    )
    results = outfeed.dequeue(wait_for_completion=True)
    with started(infeed) as session:
        threads = [threading.Thread(target=session.run, args=[op]) for _ in range(4)]
        for action in [thread.start for thread in threads] + [thread.join for thread in threads]:
            action()
        assert (session.run(scalar()), len(session.run(results)[0])) == (1 - sum(range(200)), 200)


def test_a_queue_is_enqueued_once_in_each_graph():
    outfeed = ps.OutfeedQueue()
    with pytest.raises(ValueError, match="has not been enqueued"):
        outfeed.dequeue()
    outfeed.enqueue(1.0)
    with pytest.raises(ValueError, match="can only be enqueued once"):
        outfeed.enqueue(1.0)
    with tf.Graph().as_default(), tf.Session() as session:
        assert not outfeed.enqueued
        session.run(outfeed.enqueue(2.0))
        assert session.run(outfeed.dequeue()).tolist() == [2]


@pytest.mark.skipif(tfcompat.IS_TF1, reason="its sessions do not wait for the tuner")
@pytest.mark.parametrize("chosen, expected", [(None, False), (True, True)])
def test_no_tuning_thread_holds_up_the_end_of_a_session_unless_asked_for(chosen, expected):
    with tf.Graph().as_default():
        options = tf.data.Options()
        if chosen is not None:
            options.autotune.enabled = chosen
        dataset = tfcompat.without_autotuner(tf.data.Dataset.range(3).with_options(options))
        assert tfcompat.dataset_options(dataset).autotune.enabled is expected
