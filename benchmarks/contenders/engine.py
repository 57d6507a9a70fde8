"""The contender under test: `ps.pipeline` in a `ps.Session`, with every setting at its default."""

import os
import sys
from dataclasses import replace
from typing import Any, Callable, Optional, Sequence, Tuple

import numpy as np

import pipestages as ps
from benchmarks.models import tf_models
from benchmarks.trials import CHOSE
from benchmarks.workloads import Workload, device_mapping
from pipestages.tfcompat import tf


def build(workload: Workload, model: tf_models.Model, mapping: Sequence[int], **options: Any) -> Tuple[Any, Any]:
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
        precision=ps.PrecisionPolicy.parse("bfloat16") if workload.bfloat16 else None,
        **options,
    )
    print(f"{CHOSE}{ps.kernels_of(op)}", file=sys.stderr)
    with tf.control_dependencies([op]):
        return infeed.initializer, tf.nest.flatten(outfeed.dequeue())[0]


def prepare(workload: Workload, mapping: Optional[Sequence[int]] = None, **options: Any) -> Callable[[], float]:
    mapping = mapping or device_mapping(workload.schedule, workload.devices)
    with tf.Graph().as_default():
        model = tf_models.model(workload, mapping)
        initializer, losses = build(workload, model, mapping, **options)
        session = ps.Session()
        model.initialise(session)
        session.run(initializer)
    return lambda: float(np.sum(session.run(losses))) / workload.count


def prepare_one_core(workload: Workload) -> Callable[[], float]:
    """All stages on one device and one core, which TensorFlow's threads inherit from this one."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return prepare(replace(workload, schedule="Sequential"), [0, 0])


def prepare_merged(workload: Workload) -> Callable[[], float]:
    return prepare(workload, merge_weight_gradients=workload.merged)
