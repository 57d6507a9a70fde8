"""Measures layers where they will run: in the engine, with its kernels, threads and accumulators.

Each layer is made a stage, and the stages are spread over the devices, so that the cores compete for memory as they
will in training. The time of each op is its median over the micro-batches, which a passing disturbance does not move.
"""

from typing import Any, Dict, Mapping, Optional, Sequence

import numpy as np

from pipestages.core.backends import ENGINE, choose_backend
from pipestages.engine import Phase, Rate, built_pipelines
from pipestages.planner.costs.footprint import Footprint
from pipestages.planner.costs.timeline import Timeline
from pipestages.planner.search.frontier import SCHEDULES_WITH_A_FORMULA
from pipestages.planner.search.plans import Profile
from pipestages.schedule import Kind, PipelineSchedule
from pipestages.session import Session, session_config
from pipestages.tfcompat import tf, visible_gpus

_WARM_STEPS, _TRACED_STEPS = 2, 3


def can_measure() -> bool:
    """Whether layers can be timed here. TensorFlow's trace times the CPU's kernels only."""
    return choose_backend() == ENGINE and not visible_gpus()


def profiling_options(devices: int) -> Dict[str, Any]:
    """The keywords of `pipeline()` for a short step that still has a steady state."""
    count = 2 * devices + 4
    options = {"gradient_accumulation_count": count, "replicas": 1, "recompute": False, "merge_weight_gradients": 1}
    return {**options, "kernels": "in_flight=1"}  # by rule, and so that an op's time is its own


def profiling_schedule(schedules: Sequence[PipelineSchedule]) -> PipelineSchedule:
    """The schedule to profile under. ZeroBubble times B and W apart, and takes any mapping of stages to devices."""
    return schedules[0] if set(schedules) <= set(SCHEDULES_WITH_A_FORMULA) else PipelineSchedule.ZeroBubble


def measure(
    names: Sequence[str], step: Any, initializer: tf.Operation, feed: Optional[Mapping[Any, Any]] = None
) -> Profile:
    """Runs the default graph's pipeline from fresh weights, and counts each of its stages as one layer."""
    graph = tf.get_default_graph()
    built = built_pipelines(graph)[-1]
    count = built.spec.count * built.spec.batch_serialization_iterations
    with Session() as session:
        session.run(
            [tf.global_variables_initializer(), tf.local_variables_initializer(), tf.tables_initializer()], feed
        )
        session.run(initializer)
        for _ in range(_WARM_STEPS):
            session.run(step, feed)
        timelines = [Timeline(session, step, feed, count) for _ in range(_TRACED_STEPS)]
    times = np.median([_pass_times(timeline, len(names)) for timeline in timelines], axis=0)
    layer_of = {op: origin.stage for op, origin in built.flow.trace.origins.items() if origin.phase is Phase.FORWARD}
    elements = {tensor.name: shape for tensor, shape in zip(built.flow.trace.elements, timelines[0].element_shapes)}
    footprint = Footprint(layer_of, set(built.flow.at(Rate.MICRO_BATCH)), {**timelines[0].shapes, **elements})
    links = built.partition.links.items()
    stashed = [t for (source, target), tensors in links if source.kind is Kind.F != target.kind for t in tensors]
    copies = _elements(tf.global_variables()) / max(_elements(tf.trainable_variables()), 1)
    return Profile(
        layers=footprint.layers(names, times.tolist(), stashed, copies),
        update=min(map(_time_outside_stages, timelines)),
        ties=footprint.ties,
        cores=session_config(graph).inter_op_parallelism_threads,
    )


def _pass_times(timeline: Timeline, layers: int) -> np.ndarray:
    """Each layer's forward and backward time, and the weight gradient's part of the latter."""
    columns = {Kind.F: [0], Kind.B: [1], Kind.BW: [1], Kind.W: [1, 2]}
    times = np.zeros((layers, 3))
    for node in timeline.nodes:
        if not node.waits:
            times[node.stage, columns[node.kind]] += np.median(np.diff(node.spans))
    return times


def _time_outside_stages(timeline: Timeline) -> float:
    starts, ends = zip(*timeline.actions().values())
    return min(starts) + timeline.end - max(ends)


def _elements(variables: Sequence[tf.Variable]) -> int:
    return sum(variable.shape.num_elements() or 0 for variable in variables)
