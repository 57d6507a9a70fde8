"""Several micro-batches on a device at once."""

import threading

import numpy as np
import pytest

import pipestages as ps
from pipestages.session import session_config
from pipestages.tfcompat import IS_TF1, tf
from tests.engine import models
from tests.engine.harness import Case, assert_same, counting, run_once, run_pipelined, same, scalar, sgd


def dropout_in_a_conditional():
    return models.around(lambda h: tf.cond(h[0, 0] > 0, lambda: tf.nn.dropout(h, rate=0.5), lambda: h))


@pytest.mark.parametrize(
    "model, options",
    [
        (models.tied_embedding, {"pipeline_schedule": "Interleaved", "device_mapping": [0, 1, 0]}),
        (models.state_that_feeds_the_loss, {"pipeline_schedule": "ZeroBubble", "devices": ["/CPU:0", "/CPU:1"]}),
        (dropout_in_a_conditional, {"recompute": True}),
    ],
)
def test_the_bits_do_not_depend_on_how_many_are_in_flight(model, options):
    def result(in_flight):
        kernels = ps.Kernels("none", in_flight=in_flight, threads=1)
        return run_pipelined(Case(model, count=9, replicas=2, options={**options, "kernels": kernels}))

    assert_same(result(5), result(1), exactly=True)


def test_micro_batches_overlap_on_one_device_and_still_leave_in_order():
    second_has_ended = threading.Event()

    def first_waits_for_second(x):
        assert second_has_ended.wait(30) if x == 0 else second_has_ended.set() is None
        return x

    stage = lambda x: tf.reshape(tf.py_func(first_waits_for_second, [x], tf.float32, stateful=False), [])  # noqa: E731
    (values,), _ = run_once([stage], 4, counting(), kernels="in_flight=2")
    np.testing.assert_array_equal(values, range(4))


def test_it_is_reported_where_only_one_can_be_in_flight(caplog):
    options = {"pipeline_schedule": "Sequential", "optimizer_function": sgd(), "kernels": "in_flight=2"}
    run_once([same, lambda x: x * scalar()], 2, counting(), **options)
    assert "in_flight=2 has no effect: the Sequential schedule" in caplog.text


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1.15 keeps one micro-batch on each device")
@pytest.mark.parametrize(
    "cores, count, memory, in_flight, inter_op, intra_op",
    [
        (2, 32, 1 << 30, 1, 2, 1),
        (16, 32, 1 << 30, 15, 16, 1),
        (16, 4, 1 << 30, 4, 4, 16),  # too few micro-batches for the cores, so they share kernels too
        (16, 32, 1, 1, 2, 16),
    ],
)
def test_spare_cores_get_work_unasked(graph, monkeypatch, cores, count, memory, in_flight, inter_op, intra_op):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr("pipestages.base.machine.memory", lambda: memory)
    stages = [same, lambda x: x * scalar()]
    op = ps.pipeline(stages, count, infeed_queue=counting(), optimizer_function=sgd(), outfeed_mask=[True])
    config = session_config(graph)
    assert ps.kernels_of(op).in_flight == in_flight
    assert (config.inter_op_parallelism_threads, config.intra_op_parallelism_threads) == (inter_op, intra_op)


def test_python_inside_a_conditional_keeps_a_device_to_one_micro_batch():
    stage = lambda x: tf.cond(x > 0, lambda: tf.py_func(lambda v: -v, [x], tf.float32), lambda: x)  # noqa: E731
    op = ps.pipeline([lambda x: tf.reshape(stage(x), [])], 4, infeed_queue=counting(), outfeed_queue=ps.OutfeedQueue())
    assert ps.kernels_of(op).in_flight == 1
