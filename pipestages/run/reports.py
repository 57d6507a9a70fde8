"""What a command reports, the same for every model: the allocation table at its start, and results.json at its end."""

from typing import Any, Dict, List, Mapping, Optional, Sequence

import pipestages as ps
from pipestages import compose
from pipestages.base.text import shorten, table
from pipestages.config.keys import left_to_planner
from pipestages.core.backends import choose_backend
from pipestages.run.job import Job
from pipestages.run.model import Program
from pipestages.run.runner import Runner
from pipestages.run.storage import folder
from pipestages.run.storage.checkpoints import Checkpoint

_SPEED = ("samples_per_second", "compile_seconds", "timed_seconds")


def write_results(
    job: Job, command: str, checkpoint: Optional[Checkpoint], speed: Mapping[str, Any], **details: Any
) -> None:
    """Reports on a command that used the weights in `checkpoint`. `details` holds `metrics`, and may add to them."""
    training = checkpoint.training if checkpoint else {}
    results = {
        "command": command,
        "steps": checkpoint.step if checkpoint else 0,
        **{name: speed[name] for name in _SPEED},
        **details,
        "skipped_steps": training.get("skipped_steps", 0),
        "training": training,
        "backend": choose_backend(),
        "pipestages": ps.__version__,
        "config": job.model.config,
    }
    folder.write_json(job.output / folder.RESULTS, results)


def earlier_report(job: Job, checkpoint: Optional[Checkpoint]) -> Dict[str, Any]:
    """The folder's results, if they are about these very weights. Other runs may have had as many steps."""
    results = folder.read_results(job.output)
    if checkpoint is None or (results.get("steps"), results.get("training")) != (checkpoint.step, checkpoint.training):
        return {}
    return results


def earlier_evaluation(job: Job, checkpoint: Checkpoint) -> Dict[str, float]:
    """The scores that these weights already have in the folder, which a command that evaluates nothing must keep."""
    results = earlier_report(job, checkpoint)
    return results.get("metrics", {}) if results.get("evaluated") else {}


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
