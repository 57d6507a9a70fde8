"""Plain TensorFlow: one graph op that accumulates the micro-batches' gradients in a `tf.while_loop`, then updates."""

import contextlib
import functools
import os
import statistics
import time
from dataclasses import dataclass, replace
from typing import Any, Callable, List

from benchmarks import tf_layers
from benchmarks.stock import tf
from benchmarks.workloads import LEARNING_RATE, STAGES, Workload


@dataclass(frozen=True)
class Settings:
    """The defaults are TensorFlow's own."""

    xla: bool = False
    intra_op_threads: int = 0
    inter_op_threads: int = 0
    rewrites_off: bool = False  # as in ps.Session


def _model(workload: Workload, x: Any, target: Any) -> Any:
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        for number in range(STAGES):
            x = tf_layers.stage(workload, number, x)
    return tf_layers.loss(x, target)


def _build(workload: Workload, iterator: Any, xla: bool) -> Any:
    _model(workload, *iterator.get_next())  # makes the variables, outside the loop
    weights = tf.trainable_variables()
    sums = [tf.Variable(tf.zeros(weight.shape), trainable=False, use_resource=True) for weight in weights]

    def micro_batch(index: Any, total: Any) -> List[Any]:
        updates = tf.get_collection_ref(tf.GraphKeys.UPDATE_OPS)
        del updates[:]
        element = iterator.get_next()
        with tf.xla.experimental.jit_scope() if xla else contextlib.ExitStack():
            loss = _model(workload, *element)
            gradients = tf.gradients(loss, weights)
        with tf.control_dependencies(
            updates + [one.assign_add(g, read_value=False) for one, g in zip(sums, gradients)]
        ):
            return [index + 1, total + loss]

    _, total = tf.while_loop(lambda index, _: index < workload.count, micro_batch, [0, 0.0], back_prop=False)
    with tf.control_dependencies([total]):
        means = [one.read_value() / workload.count for one in sums]
        update = tf.train.GradientDescentOptimizer(LEARNING_RATE).apply_gradients(zip(means, weights))
    with tf.control_dependencies([update]):
        resets = [one.assign(tf.zeros(one.shape), read_value=False) for one in sums]
    with tf.control_dependencies(resets):
        return total / workload.count


def _prepare(workload: Workload, settings: Settings) -> Callable[[], float]:
    with tf.Graph().as_default():
        iterator = tf.data.make_initializable_iterator(tf_layers.dataset(workload).prefetch(3))
        loss = _build(workload, iterator, settings.xla)
        config = tf.ConfigProto(
            intra_op_parallelism_threads=settings.intra_op_threads,
            inter_op_parallelism_threads=settings.inter_op_threads,
            use_per_session_threads=bool(settings.inter_op_threads),
        )
        if settings.rewrites_off:
            rewrites = config.graph_options.rewrite_options
            rewrites.remapping = rewrites.arithmetic_optimization = rewrites.OFF
        session = tf.Session(config=config)
        session.run([tf.global_variables_initializer(), iterator.initializer])
    return lambda: float(session.run(loss))


def prepare_default(workload: Workload) -> Callable[[], float]:
    return _prepare(workload, Settings())


def prepare_tuned(workload: Workload) -> Callable[[], float]:
    """With oneDNN, and the fastest thread pools, graph rewrites and XLA setting, found in that order."""

    @functools.lru_cache(maxsize=None)
    def best_time(settings: Settings) -> float:
        step, times = _prepare(workload, settings), []
        step()
        while len(times) < 2 or sum(times) < 0.5:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    cores = os.cpu_count() or 1
    best = min((Settings(False, *pool) for pool in [(1, cores), (cores, 1), (cores, cores)]), key=best_time)
    best = min(best, replace(best, rewrites_off=True), key=best_time)
    best = min(best, replace(best, xla=True), key=best_time)
    return _prepare(workload, best)
