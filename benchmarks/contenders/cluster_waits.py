"""Stages that wait instead of computing, on a cluster. They call no Python, which would run on the chief."""

import time
from typing import Any, Callable

import pipestages as ps
from benchmarks.tables import waiting
from benchmarks.workloads import Workload
from pipestages.tfcompat import tf


def _late(value: tf.Tensor, waits: int = 1) -> tf.Tensor:
    """A dataset is the one part of TensorFlow that can sleep."""
    types = {"output_types": [value.dtype], "output_shapes": [value.shape]}
    ready = tf.raw_ops.TensorDataset(components=[value], output_shapes=[value.shape])
    late = tf.raw_ops.SleepDataset(input_dataset=ready, sleep_microseconds=int(waits * waiting.WAIT * 1e6), **types)
    return tf.raw_ops.DatasetToSingleElement(dataset=late, **types)[0]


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
