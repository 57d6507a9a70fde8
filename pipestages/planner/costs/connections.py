"""Measures how long a tensor takes between the workers of a cluster."""

import time
from typing import Sequence

from pipestages.cluster import Cluster
from pipestages.planner.search.plans import Connection
from pipestages.tfcompat import tf

_LARGE = 1 << 20  # floats
_ROUND_TRIPS, _ROUNDS = 4, 3


def measure_connection(joined: Cluster, devices: int) -> Connection:
    """The highest latency and the lowest bandwidth between neighbours among the first `devices` workers."""
    names = [worker.devices[0] for worker in joined.workers[:devices]]
    times = [[_one_way(joined, pair, size) for size in (1, _LARGE)] for pair in zip(names, names[1:])]
    slowest = max(max(large - small for small, large in times), 1e-6)
    return Connection(max(small for small, _ in times), 4 * _LARGE / slowest)


def _one_way(joined: Cluster, pair: Sequence[str], size: int) -> float:
    """A long rally less a short one leaves the hops alone, without the cost of starting a run."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # or it would leave out the way there and back
    with tf.Graph().as_default(), tf.Session(joined.target, config=config) as session:
        with tf.device(pair[0]):
            rally = [tf.random.uniform([size])]
        for hop in range(2 + 2 * _ROUND_TRIPS):
            with tf.device(pair[1 - hop % 2]):
                rally.append(tf.raw_ops.Snapshot(input=rally[-1]))
        short, long = (min(_seconds(session, end.op) for _ in range(_ROUNDS + 1)) for end in (rally[2], rally[-1]))
    return max(long - short, 0) / (2 * _ROUND_TRIPS)


def _seconds(session: tf.Session, op: tf.Operation) -> float:
    start = time.perf_counter()
    session.run(op)
    return time.perf_counter() - start
