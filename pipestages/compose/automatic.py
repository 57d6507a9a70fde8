"""Automatic assignment: profile the layers, then search."""

import dataclasses
from typing import Any, Callable, Dict, Optional, Sequence, Tuple

from pipestages import cluster
from pipestages.backends import GRAPHCORE, choose_backend
from pipestages.compose.arguments import pipeline_arguments
from pipestages.compose.assignment import Assignment
from pipestages.compose.estimate import estimate
from pipestages.compose.layers import Layer
from pipestages.compose.network import Network
from pipestages.compose.profiler import can_measure, measure, profiling_options, profiling_schedule
from pipestages.compose.training import Training
from pipestages.errors import UserError
from pipestages.pipeline import pipeline
from pipestages.queues import InfeedQueue, OutfeedQueue
from pipestages.schedule import PipelineSchedule
from pipestages.schedule.plans import Plan, Profile, predict
from pipestages.schedule.search import Limits, find_plan
from pipestages.spec import whole_number
from pipestages.tfcompat import tf

# Where devices are threads of one process, an idle one takes on the others' ops. A smaller bubble then gains nothing,
# so ZeroBubble only adds actions, while Grouped leaves most for an idle thread to do.
_FOR_SHARED_CORES = (PipelineSchedule.Grouped, PipelineSchedule.Interleaved, PipelineSchedule.Sequential)

Make = Callable[[], Tuple[Network, Training, Any]]


def auto_plan(
    make: Make, count: int, devices: int, inputs: Sequence[Any] = (), memory: Optional[float] = None, **options: Any
) -> Plan:
    """The fastest way to train a network on at most `devices` devices, each with `memory` bytes.

    Args:
        make: returns the network, its `Training` and an endless dataset of micro-batches. It is called once, in a
            scratch graph, and must make all its tensors and variables there.
        count: the micro-batches in a step.
        inputs: plain values for the pipeline's `inputs`.
        options: further keywords of `pipeline()`. A `pipeline_schedule` or a `recompute` among them is kept to.
    """
    limits = limits_for(devices, memory, options.get("pipeline_schedule"), options.get("recompute"))
    count = whole_number("count", count, 1) * options.get("batch_serialization_iterations", 1)
    if choose_backend() != GRAPHCORE:  # on the engine, replicas take turns on the same devices
        count *= options.get("replicas", 1)
    return choose_plan(profile_layers(make, devices, inputs, **options), count, limits)


def profile_layers(make: Make, devices: int, inputs: Sequence[Any] = (), **options: Any) -> Profile:
    """Each layer's time and sizes, with the head counted in the last. The arguments are those of `auto_plan`."""
    limits = limits_for(devices, None, options.get("pipeline_schedule"), None)
    with tf.Graph().as_default():
        tf.get_variable_scope().set_use_resource(True)
        network, training, dataset = make()
        names, assignment = [layer.name for layer in network.layers], spread_evenly(network.layers, devices)
        if not can_measure():
            return estimate(names, network.stages(assignment), inputs, dataset)
        infeed, outfeed = InfeedQueue(dataset), OutfeedQueue()
        arguments: Dict[str, Any] = {
            **pipeline_arguments(network, assignment, training),
            **options,
            **profiling_options(len(set(assignment.devices))),
            "pipeline_schedule": profiling_schedule(limits.schedules),
        }
        step = pipeline(inputs=list(inputs), infeed_queue=infeed, outfeed_queue=outfeed, **arguments)
        return measure(names, step, infeed.initializer)


def spread_evenly(layers: Sequence[Layer], devices: int) -> Assignment:
    """A stage for each layer, and as many layers on each device."""
    used = min(devices, len(layers))
    return Assignment.one_per_stage(layers, [index * used // len(layers) for index in range(len(layers))])


def limits_for(devices: int, memory: Optional[float], schedule: Any, recompute: Optional[bool]) -> Limits:
    """None leaves the schedule, or the recomputation, to the search."""
    if recompute not in (None, True, False):
        raise UserError(f"recompute must be True, False or None here, since the stages are not known yet: {recompute}.")
    limits = Limits(whole_number("devices", devices, 1), memory, recompute=recompute)
    if schedule is not None:
        return dataclasses.replace(limits, schedules=(PipelineSchedule.parse(schedule),))
    shares_cores = can_measure() and cluster.current() is None
    return dataclasses.replace(limits, schedules=_FOR_SHARED_CORES) if shares_cores else limits


def choose_plan(profile: Profile, count: int, limits: Limits) -> Plan:
    """`find_plan`, among the plans that the back end can run."""
    if choose_backend() != GRAPHCORE:
        return find_plan(profile, count, limits)
    plans, choices = [], [False, True] if limits.recompute is None else [limits.recompute]
    for recompute in choices:  # IPUs recompute all stages or none
        try:
            plan = find_plan(profile, count, dataclasses.replace(limits, for_ipus=True, recompute=recompute))
            plans.append(dataclasses.replace(plan, recompute=(recompute,) * len(plan.stages)))
        except UserError:
            if recompute == choices[-1] and not plans:
                raise
    return min(plans, key=lambda plan: predict(profile, plan, count).step_time)
