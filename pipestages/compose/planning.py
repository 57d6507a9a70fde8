"""Automatic assignment: profile the layers, then search."""

from typing import Any, Callable, Dict, Optional, Sequence, Tuple

from pipestages.base.layers_per_device import layer_devices
from pipestages.base.values import whole_number
from pipestages.compose.arguments import pipeline_arguments
from pipestages.compose.assignment import Assignment
from pipestages.compose.layers import Layer
from pipestages.compose.network import Network
from pipestages.compose.training import Training
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.core.pipeline import pipeline
from pipestages.core.queues import InfeedQueue, OutfeedQueue
from pipestages.planner.choice import choose_plan, limits_for
from pipestages.planner.costs.estimate import estimate
from pipestages.planner.costs.profiler import can_measure, measure, profiling_options, profiling_schedule
from pipestages.planner.search.plans import Plan, Profile
from pipestages.schedule import PipelineSchedule
from pipestages.tfcompat import tf

Make = Callable[[], Tuple[Network, Training, tf.data.Dataset]]


def auto_plan(
    make: Make, count: int, devices: int, inputs: Sequence[Any] = (), memory: Optional[float] = None, **options: Any
) -> Plan:
    """The fastest plan for training a network: its cuts, devices, schedule and recomputation.

    Args:
        make: returns the network, its `Training` and an endless dataset of micro-batches. It is called once, in a
            scratch graph, and must make all its tensors and variables there.
        count: the micro-batches in a step.
        devices: the most devices to use.
        inputs: plain values for the pipeline's `inputs`.
        memory: the bytes that each device has; None is no limit.
        options: further keywords of `pipeline()`. A `pipeline_schedule` or a `recompute` among them is kept to.
    """
    limits = limits_for(devices, memory, options.get("pipeline_schedule"), options.get("recompute"))
    count = whole_number("count", count, 1) * options.get("batch_serialization_iterations", 1)
    if choose_backend() != GRAPHCORE:  # on the engine, replicas take turns on the same devices
        count *= options.get("replicas", 1)
    options["pipeline_schedule"] = profiling_schedule(limits.schedules)
    return choose_plan(profile_layers(make, devices, inputs, **options), count, limits)


def profile_layers(make: Make, devices: int, inputs: Sequence[Any] = (), **options: Any) -> Profile:
    """Each layer's time and sizes, with the head counted in the last.

    Args:
        make: returns the network, its `Training` and an endless dataset of micro-batches. It is called once, in a
            scratch graph, and must make all its tensors and variables there.
        devices: the most devices to spread the layers over while they are timed.
        inputs: plain values for the pipeline's `inputs`.
        options: further keywords of `pipeline()`.
    """
    devices = whole_number("devices", devices, 1)
    schedule = PipelineSchedule.parse(options.get("pipeline_schedule") or "ZeroBubble")  # which suits any search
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
            "pipeline_schedule": profiling_schedule([schedule]),
        }
        step = pipeline(inputs=list(inputs), infeed_queue=infeed, outfeed_queue=outfeed, **arguments)
        return measure(names, step, infeed.initializer)


def spread_evenly(layers: Sequence[Layer], devices: int) -> Assignment:
    """A stage for each layer, with the layers divided evenly among the devices."""
    return Assignment.one_per_stage(layers, layer_devices([-1], len(layers), min(devices, len(layers)))[1:-1])
