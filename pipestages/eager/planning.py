"""Plans a task that has a stage for each of its parts. It is timed in a session, on copies of the variables."""

from typing import Any, Callable, List, Optional, Sequence

from pipestages import engine
from pipestages.base.layers_per_device import layer_devices
from pipestages.eager.batches import joined
from pipestages.eager.calls import Loader
from pipestages.eager.options import COUNT, Options
from pipestages.eager.programs import Program, Programs
from pipestages.eager.task import Task
from pipestages.planner.choice import choose_plan, limits_for
from pipestages.planner.costs.estimate import estimate_ops
from pipestages.planner.costs.profiler import can_measure, measure, profiling_options, profiling_schedule
from pipestages.planner.search.plans import Plan, Profile
from pipestages.tfcompat import tf

Read = Callable[[Sequence[tf.Tensor]], List[Any]]


def plan_task(
    task: Task,
    names: Sequence[str],
    micro_batch: Any,
    options: Options,
    devices: int,
    memory: Optional[float],
    read: Read,
) -> Plan:
    """`read` gives the values of tensors outside the pipeline."""
    limits = limits_for(devices, memory, options.keywords.get("pipeline_schedule"), options.keywords.get("recompute"))
    mapping = layer_devices([-1], len(names), min(limits.devices, len(names)))[1:-1]
    short = profiling_options(len(set(mapping)))
    short.update({COUNT: short.pop("gradient_accumulation_count")}, batch_serialization_iterations=1)
    trial = options.replace(**short, device_mapping=mapping, pipeline_schedule=profiling_schedule(limits.schedules))
    batch = joined([micro_batch] * trial.step_size)
    profile = _profile(Programs(task, trial).program(batch), names, batch.arguments, read)
    return choose_plan(profile, options.step_size, limits)


def _profile(program: Program, names: Sequence[str], arguments: Sequence[Any], read: Read) -> Profile:
    graph, built, loader = program.graph, engine.find_built(program.op), Loader(program.graph)
    assert built is not None
    trace, feed = built.flow.trace, {}
    if can_measure():
        arrays = [value.numpy() if hasattr(value, "numpy") else value for value in arguments]
        feed = dict(zip([*loader.placeholders, *program.fields.arguments], [*read(loader.values()), *arrays]))
    with graph.as_default():
        trained = {gradient.variable.handle for gradient in trace.gradients}
        for handle, assignment in loader.assignments.items():
            keys = [tf.GraphKeys.GLOBAL_VARIABLES] + [tf.GraphKeys.TRAINABLE_VARIABLES] * (handle in trained)
            tf.add_to_collections(keys, graph.stand_in(handle, assignment))
        if can_measure():
            return measure(names, program.op, tf.no_op(), feed)
        stages = {op: origin.stage for op, origin in trace.origins.items() if origin.phase is engine.Phase.FORWARD}
        return estimate_ops(names, stages, set(built.flow.at(engine.Rate.MICRO_BATCH)))
