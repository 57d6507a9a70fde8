"""`pipestages plan`, and the allocation table that `train` also shows."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Sequence

import yaml

import pipestages as ps
from pipestages import compose
from pipestages.backends import choose_backend
from pipestages.errors import UserError
from pipestages.run import folder
from pipestages.run.console import shorten, table
from pipestages.run.keys import left_to_planner
from pipestages.run.model import Mode, Model, Program
from pipestages.run.runner import Runner, fresh_graph

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Costing:
    """Further columns of the allocation table, the text under it, and further entries of plan.json."""

    columns: Mapping[str, Sequence[str]]
    text: str
    content: Mapping[str, Any]


def plan(model: Model, output: Optional[Path] = None, costing: Optional[Costing] = None) -> None:
    """Shows the resolved config and the stages, and with an `output` folder writes them to plan.json."""
    with fresh_graph(model.config):
        runner = Runner(model, Mode.TRAIN)
        description = describe(runner, costing.columns if costing else None)
    settings = {name: value for name, value in model.config.items() if value is not None}
    settings = {name: value for name, value in settings.items() if name not in left_to_planner(model.config)}
    steps: Optional[int] = None
    try:
        steps = model.train_steps()
        length = f"{steps:,} steps"
    except UserError as error:
        length = f"The number of steps is not known yet. {error}"
    _logger.info("%s", yaml.safe_dump(settings, default_flow_style=None, sort_keys=False, width=100))
    _logger.info("%s\n%s", description, length)
    if costing:
        _logger.info("%s", costing.text)
    if output is not None:
        with folder.locked(output):
            content = {"steps": steps, "global_batch_size": runner.global_batch_size, "config": model.config}
            content.update(costing.content if costing else {})
            folder.write_json(output / "plan.json", {"stages": allocation(runner.program), **content})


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
