"""Deep pipelines on a small machine: the stages wait instead of computing, so any number of them overlap."""

import functools
import statistics
import time
from typing import Any, Callable, Iterable, List, Sequence

import pipestages as ps
from benchmarks.workloads import device_mapping
from pipestages.schedule import Costs, build_schedule, simulate
from pipestages.tfcompat import pure_call, tf

DEVICE_COUNTS, COUNT = (4, 8), 16
WAIT = 0.03  # seconds for each of a stage's F, B and W
OVER_A_NETWORK = [ps.PipelineSchedule[name] for name in ("Grouped", "Interleaved", "GPipe", "ZeroBubble")]
HEADER = ["schedule"] + [
    f"{devices} devices: {what}" for devices in DEVICE_COUNTS for what in ("simulated s", "measured")
]


def _late(value: Any, waits: int = 1) -> Any:
    def wait(array: Any) -> Any:
        time.sleep(waits * WAIT)
        return array

    return tf.reshape(pure_call(wait, [value], value.dtype), value.shape)


def _stage(late: Callable[..., Any], splits: bool, x: Any) -> Any:
    """If B and W are one action it is one wait, as in the simulator. The engine would hand on B's result before W."""

    @tf.custom_gradient
    def product(x: Any, weight: Any) -> Any:
        def gradients(upstream: Any) -> Any:
            arrived = late(upstream, 1 if splits else 2)
            return arrived * weight, (late(arrived) if splits else arrived) * x

        return late(x * weight), gradients

    # With a linear stage the input gradients would not depend on the data, and be taken only once in a step.
    return tf.tanh(product(x, tf.convert_to_tensor(tf.Variable(1.0, use_resource=True))))


def pipeline(schedule: ps.PipelineSchedule, mapping: Sequence[int], count: int, late: Callable[..., Any]) -> Any:
    stage = functools.partial(_stage, late, schedule.name.startswith("ZeroBubble"))
    return ps.pipeline(
        [lambda: stage(tf.random.uniform([]))] + [stage] * (len(mapping) - 1),
        count,
        outfeed_queue=ps.OutfeedQueue(),
        optimizer_function=lambda loss: ps.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(1e-3), loss),
        device_mapping=list(mapping),
        pipeline_schedule=schedule,
    )


def _measured(schedule: ps.PipelineSchedule, mapping: Sequence[int], count: int) -> float:
    with tf.Graph().as_default():
        op = pipeline(schedule, mapping, count, _late)
        with ps.Session() as session:
            session.run(tf.global_variables_initializer())
            ends = []
            for _ in range(3):
                session.run(op)
                ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in zip(ends, ends[1:]))


def rows() -> Iterable[List[str]]:
    for schedule in ps.PipelineSchedule:
        cells, count = [schedule.name], 2 if schedule is ps.PipelineSchedule.Sequential else COUNT
        for devices in DEVICE_COUNTS:
            mapping = device_mapping(schedule.name, devices)
            simulated = simulate(build_schedule(schedule, mapping, count), Costs(WAIT, WAIT, WAIT)).step_time
            cells += [f"{simulated:.2f}", f"{_measured(schedule, mapping, count) / simulated - 1:+.1%}"]
        yield cells
