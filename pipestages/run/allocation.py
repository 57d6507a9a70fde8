"""The allocation table: each stage's device and layers, and how a step is made up."""

from typing import Any, Dict, List, Mapping, Optional, Sequence

import pipestages as ps
from pipestages import compose
from pipestages.base.text import shorten, table
from pipestages.config.keys import left_to_planner
from pipestages.core.backends import choose_backend
from pipestages.run.model import Program
from pipestages.run.runner import Runner


def allocation(program: Program) -> List[Dict[str, Any]]:
    """Each stage's device and layers."""
    count = len(program.stages)
    devices = range(count) if program.device_mapping is None else program.device_mapping
    layers = program.layers or [[getattr(stage, "__name__", "unnamed")] for stage in program.stages]
    return [{"stage": stage, "device": devices[stage], "layers": list(layers[stage])} for stage in range(count)]


def describe(runner: Runner, more: Optional[Mapping[str, Sequence[str]]] = None) -> str:
    """The allocation table, and how a step is made up. Stages that `compose` has traced show their size too."""
    stages, traced = allocation(runner.program), compose.allocation()
    columns: Dict[str, Sequence[Any]] = {
        "stage": [row["stage"] for row in stages],
        "device": [row["device"] for row in stages],
    }
    if len(traced) == len(stages):
        columns["parameters"] = [f"{stage.parameters:,}" for stage in traced]
    columns.update(more or {})
    columns["layers"] = [shorten(row["layers"]) for row in stages]
    schedule = ps.PipelineSchedule.parse(runner.options["pipeline_schedule"]).name
    if not runner.is_planned and "pipeline_schedule" in left_to_planner(runner.config):
        schedule = "the planner's"
    return (
        f"{table(list(columns), list(zip(*columns.values())))}\n"
        f"Back end: {choose_backend()}. Schedule: {schedule}. Global batch: {runner.global_batch_size:,} = "
        f"micro-batch {runner.config['micro_batch_size']} x count {runner.micro_batches_per_replica} "
        f"x replicas {runner.options['replicas']}."
    ) + (f"\nKernels: {runner.kernels}" if runner.kernels else "")
