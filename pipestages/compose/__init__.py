"""The stage builder: named layers and an assignment become the arguments of `pipeline()`.

Every way of cutting a model comes down to a `Network` and an `Assignment`.
"""

from pipestages.compose.allocation import StageSummary, allocation
from pipestages.compose.arguments import pipeline_arguments
from pipestages.compose.assignment import Assignment
from pipestages.compose.layers import Layer, chain
from pipestages.compose.memory import stage_options
from pipestages.compose.mixin import PipelineMixin, pipelined, register
from pipestages.compose.network import Network
from pipestages.compose.planning import auto_plan, profile_layers
from pipestages.compose.training import Training

__all__ = [
    "Assignment",
    "Layer",
    "Network",
    "PipelineMixin",
    "StageSummary",
    "Training",
    "allocation",
    "auto_plan",
    "chain",
    "pipeline_arguments",
    "profile_layers",
    "pipelined",
    "register",
    "stage_options",
]
