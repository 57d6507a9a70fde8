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
    replicas: int = 1,
    options: Optional[Sequence[PipelineStageOptions]] = None,
) -> Dict[str, Any]:
    """The keywords of `pipeline()` that describe the model. The caller adds the counts, the inputs and the queues.

    Without `training` the pipeline is for inference. `options`, from `stage_options`, serve both passes.
    """
    arguments: Dict[str, Any] = {
        "computational_stages": network.stages(assignment),
        "device_mapping": list(assignment.devices),
        "replicas": replicas,
    }
    if training is not None:
        arguments["optimizer_function"] = training.optimizer_function(network.outputs, replicas)
    if options is not None:
        arguments["forward_propagation_stages_poplar_options"] = list(options)
        if training is not None:
            arguments["backward_propagation_stages_poplar_options"] = list(options)
    for stage, (layers, device) in enumerate(zip(assignment.stages, assignment.devices)):
        logging.getLogger(__name__).info("Stage %d is on device %d: %s", stage, device, ", ".join(layers))
    return arguments
