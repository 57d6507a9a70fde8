"""The contender under test: `ps.pipeline` in a `ps.Session`, with only the settings that its workload names."""

import os
from dataclasses import replace
from typing import Any, Callable, Optional, Sequence, Tuple

import numpy as np

import pipestages as ps
from benchmarks import tf_models
from benchmarks.workloads import Workload, device_mapping
from pipestages.tfcompat import tf


def build(workload: Workload, model: tf_models.Model, mapping: Sequence[int]) -> Tuple[Any, Any]:
    """Return the infeed's initializer, and the step's summed loss."""
    infeed, outfeed = ps.InfeedQueue(model.dataset), ps.OutfeedQueue()
    op = ps.pipeline(
        **model.arguments,
        gradient_accumulation_count=workload.count,
        infeed_queue=infeed,
        outfeed_queue=outfeed,
        accumulate_outfeed=True,
        device_mapping=list(mapping),
        pipeline_schedule=workload.schedule,
        merge_weight_gradients=workload.merged,
    )
    with tf.control_dependencies([op]):
        return infeed.initializer, tf.nest.flatten(outfeed.dequeue())[0]


def prepare(workload: Workload, mapping: Optional[Sequence[int]] = None) -> Callable[[], float]:
    mapping = mapping or device_mapping(workload.schedule)
    with tf.Graph().as_default():
        model = tf_models.model(workload, mapping)
        initializer, losses = build(workload, model, mapping)
        session = ps.Session()
        model.initialise(session)
        session.run(initializer)
    return lambda: float(np.sum(session.run(losses))) / workload.count


def prepare_one_core(workload: Workload) -> Callable[[], float]:
    """All stages on one device and one core, which TensorFlow's threads inherit from this one."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return prepare(replace(workload, schedule="Sequential"), [0, 0])


def prepare_unmerged(workload: Workload) -> Callable[[], float]:
    return prepare(replace(workload, merged=1))
