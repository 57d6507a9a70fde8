"""The contender under test: `ps.pipeline` in a `ps.Session`, with every setting at its default."""

from typing import Any, Callable, Tuple

import numpy as np

import pipestages as ps
from benchmarks import tf_layers
from benchmarks.workloads import LEARNING_RATE, Workload
from pipestages.tfcompat import tf


def build(workload: Workload, dataset: Any, count: int) -> Tuple[Any, Any, Any]:
    """Return the infeed's initializer, the step, and the step's summed loss."""
    infeed, outfeed = ps.InfeedQueue(dataset), ps.OutfeedQueue()
    op = ps.pipeline(
        [
            lambda x, target: (tf_layers.stage(workload, 0, x), target),
            lambda x, target: tf_layers.loss(tf_layers.stage(workload, 1, x), target),
        ],
        count,
        infeed_queue=infeed,
        outfeed_queue=outfeed,
        accumulate_outfeed=True,
        optimizer_function=lambda loss: ps.OptimizerFunctionOutput(
            tf.train.GradientDescentOptimizer(LEARNING_RATE), loss
        ),
        reduction_method="mean",
        pipeline_schedule="Interleaved",
    )
    with tf.control_dependencies([op]):
        return infeed.initializer, op, outfeed.dequeue()[0]


def prepare(workload: Workload) -> Callable[[], float]:
    with tf.Graph().as_default():
        initializer, _, losses = build(workload, tf_layers.dataset(workload), workload.count)
        session = ps.Session()
        session.run([tf.global_variables_initializer(), initializer])
    return lambda: float(np.sum(session.run(losses))) / workload.count
