"""Stages that wait instead of computing, on a cluster. They call no Python, which would run on the chief."""

import time
from typing import Any, Callable

import pipestages as ps
from benchmarks.tables import waiting
from benchmarks.workloads import Workload
from pipestages.tfcompat import tf

_IN_A_ROW = 20


def _late(value: tf.Tensor, waits: int = 1) -> tf.Tensor:
    """A dataset is the one part of TensorFlow that can sleep. This one does twice: for its element, and for its end."""
    types = {"output_types": [value.dtype], "output_shapes": [value.shape]}
    ready = tf.raw_ops.TensorDataset(components=[value], output_shapes=[value.shape])
    late = tf.raw_ops.SleepDataset(input_dataset=ready, sleep_microseconds=int(waits * waiting.WAIT / 2 * 1e6), **types)
    return tf.raw_ops.DatasetToSingleElement(dataset=late, **types)[0]


def real_wait(waits: int) -> float:
    """The seconds that a wait takes when nothing else runs. A sleep ends a little late."""
    with tf.Graph().as_default(), tf.Session() as session:
        value = tf.random.uniform([])
        for _ in range(_IN_A_ROW):
            value = _late(value, waits)
        session.run(value)
        start = time.perf_counter()
        session.run(value)
        return (time.perf_counter() - start) / _IN_A_ROW


def prepare(_: Workload, devices: int) -> Callable[[], Any]:
    """Each call returns the seconds of a step of the next schedule."""
    runs = []
    for schedule in waiting.OVER_A_NETWORK:
        with tf.Graph().as_default():
            op, session = waiting.pipeline(schedule, range(devices), waiting.COUNT, _late), ps.Session()
            session.run(tf.global_variables_initializer())
            runs.append((session, op))

    def step() -> float:
        (session, op), start = runs[0], time.perf_counter()
        session.run(op)
        runs.append(runs.pop(0))
        return time.perf_counter() - start

    return step
