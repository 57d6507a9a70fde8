"""Puts the stage builder's parts together as keywords of `pipeline()`."""

import logging
from typing import Any, Dict, Optional, Sequence

from pipestages.compose.assignment import Assignment
from pipestages.compose.network import Network
from pipestages.compose.training import Training
from pipestages.core.options import PipelineStageOptions


def pipeline_arguments(
    network: Network,
    assignment: Assignment,
    training: Optional[Training] = None,
    replicas: Optional[int] = None,
    options: Optional[Sequence[PipelineStageOptions]] = None,
) -> Dict[str, Any]:
    """The keywords of `pipeline()` that describe a model.

    The result holds only what was asked for here, so the caller may add any other keyword: the counts, the inputs,
    the queues, `replicas`, and `device_mapping` if the assignment has a device for each stage, in order.

    Args:
        network: the model.
        assignment: its stages and their devices.
        training: how to update the weights; None makes a pipeline for inference.
        replicas: copies of the pipeline; None leaves the keyword to the caller.
        options: the result of `stage_options`, for both passes; None leaves them to the IPU's compiler.

    Example:
        >>> import pipestages as ps
        >>> import tensorflow.compat.v1 as tf
        >>> from pipestages import compose
        >>> layers = compose.chain([lambda x: x * tf.get_variable("w", [], use_resource=True), tf.square])
        >>> network = compose.Network(layers, "x", fields="x")
        >>> training = compose.Training(lambda: tf.train.GradientDescentOptimizer(0.1), loss="x", learning_rate=None)
        >>> arguments = compose.pipeline_arguments(network, compose.Assignment.one_per_stage(layers), training)
        >>> sorted(arguments)
        ['computational_stages', 'optimizer_function']
        >>> infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(1.0).repeat()), ps.OutfeedQueue()
        >>> step = ps.pipeline(
        ...     **arguments, gradient_accumulation_count=4, replicas=2, infeed_queue=infeed, outfeed_queue=outfeed
        ... )
    """
    arguments = {
        "computational_stages": network.stages(assignment),
        "device_mapping": None if assignment.devices == tuple(range(len(assignment.stages))) else [*assignment.devices],
        "replicas": replicas,
        "optimizer_function": training and training.optimizer_function(network.outputs),
        "forward_propagation_stages_poplar_options": options,
        "backward_propagation_stages_poplar_options": training and options,
    }
    for stage, (layers, device) in enumerate(zip(assignment.stages, assignment.devices)):
        logging.getLogger(__name__).info("Stage %d is on device %d: %s", stage, device, ", ".join(layers))
    return {name: value for name, value in arguments.items() if value is not None}
