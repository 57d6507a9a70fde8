"""`pipestages plan`: the resolved config, its stages and their costs, and the predicted and the measured step."""

import contextlib
import dataclasses
import logging
import statistics
from typing import Any, Dict, List, Mapping, Optional, Sequence

import yaml

from pipestages.base.filesystem.paths import AnyPath
from pipestages.cli.measured_steps import measure_steps, write_trace
from pipestages.config.keys import is_auto, left_to_planner
from pipestages.errors import UserError
from pipestages.planner import picture
from pipestages.planner.costs.profiler import can_measure
from pipestages.planner.picture import Step
from pipestages.planner.search.plans import Plan, Prediction, Profile, predict, size_text
from pipestages.run.job import Job
from pipestages.run.model import Mode, Model
from pipestages.run.reports import allocation, describe
from pipestages.run.runner import Runner, fresh_graph
from pipestages.run.saved_plan import ensure_plan, profile_model, simulated_count
from pipestages.run.storage import folder
from pipestages.schedule import Costs, Kind, PipelineSchedule, build_schedule, simulate

PICTURE, TRACE = "schedule.png", "trace.json"
_MOST_DRAWN = 32  # micro-batches

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Costing:
    """Further columns of the allocation table, the text under it, and further entries of plan.json."""

    columns: Mapping[str, Sequence[str]]
    text: str
    content: Mapping[str, Any]


def plan(model: Model, output: Optional[AnyPath] = None, costing: Optional[Costing] = None) -> None:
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


def plan_with_costs(job: Job, write: bool, measure: bool) -> None:
    """Shows the plan with its costs. If `write`, or if it is to `measure`, it leaves its files in the run's folder."""
    if measure and not can_measure():
        raise UserError(
            "--measure traces the CPU's kernels only. To time steps on this hardware, use pipestages bench."
        )
    model, output = job.model, job.output if write or measure else None
    with fresh_graph(model.config):
        Runner(model, Mode.TRAIN)  # A fault in the layout is the user's to hear of, not a reason to leave costs out.
    with folder.locked(output) if output else contextlib.ExitStack():
        profile = _profile(job, output is not None, measure)
        costing = None if profile is None else _costing(job, profile, output, measure)
    plan(model, output, costing)


def _profile(job: Job, save: bool, measure: bool) -> Optional[Profile]:
    model, quick = job.model, not measure
    try:
        return ensure_plan(model, job.output, save, quick) or profile_model(model, quick)
    except UserError as error:
        if measure or is_auto(model.config):
            raise
        _logger.warning("Times and sizes are left out. %s", error)
        return None


def _costing(job: Job, profile: Profile, output: Optional[AnyPath], measure: bool) -> Costing:
    with fresh_graph(job.model.config):
        runner = Runner(job.model, Mode.TRAIN)
    chosen, count = job.model.plan or _as_configured(runner, profile), simulated_count(runner)
    prediction, drawn = predict(profile, chosen, count), min(count, _MOST_DRAWN)
    columns = _columns(prediction, chosen)
    content: Dict[str, Any] = {"prediction": {**dataclasses.asdict(prediction), "profiled": profile.measured}}
    summary = f"step: {_duration(prediction.step_time)}, of which the update is {_duration(profile.update)}."
    lines = [f"Predicted {summary} Bubble: {prediction.bubble:.0%}.", *_caveats(job, profile, chosen)]
    shortened = "" if drawn == count else f", shortened to {drawn} of its {count:,} micro-batches"
    predicted = _simulated(prediction, chosen, drawn, profile.update)
    steps = {f"Predicted step{shortened}": predicted}
    if measure and output:
        seconds, traced = measure_steps(job.model, drawn)
        content["measured_step_times"], median = seconds, statistics.median(seconds)
        lines.append(
            f"Measured step: {_duration(median)}, the median of {len(seconds)} from {_duration(min(seconds))} to "
            f"{_duration(max(seconds))}. The prediction is off by {prediction.step_time / median - 1:+.0%}."
        )
        columns["measured F + B"] = [_measured_passes(traced, stage) for stage in range(len(chosen.stages))]
        steps[f"Traced step{shortened}"] = traced
        write_trace(output / TRACE, traced, chosen.devices)
    for title, step in steps.items():
        lines += ["", f"{title} ({picture.key(step)}):", picture.as_text(step, chosen.devices)]
    if output is None:
        lines.append(f"--output DIR draws this as {PICTURE}, and --measure compares it with real steps.")
    elif picture.draw(output / PICTURE, steps, chosen.devices):
        lines.append(f"Picture: {output / PICTURE}")
    if measure and output:
        lines.append(f"Trace for Perfetto: {output / TRACE}")
    return Costing(columns, "\n".join(lines), content)


def _as_configured(runner: Runner, profile: Profile) -> Plan:
    """The cuts that the config gives. The profile has each of its stages as one layer."""
    stages, schedule = len(profile.layers), PipelineSchedule.parse(runner.options["pipeline_schedule"])
    recompute = runner.options["recompute"]
    flags = list(recompute) if isinstance(recompute, Sequence) else [recompute] * stages
    flags[-1] = flags[-1] and not schedule.backward_follows_forward  # or it would save nothing, and is not done
    devices = tuple(max(device, 0) for device in runner.program.device_mapping or range(stages))
    return Plan(tuple((layer.name,) for layer in profile.layers), devices, schedule, tuple(flags))


def _columns(prediction: Prediction, chosen: Plan) -> Dict[str, List[str]]:
    stages = prediction.stages
    columns = {
        "parameters": [f"{stage.parameters:,}" for stage in stages],
        "state": [size_text(stage.state) for stage in stages],
        "stash": [size_text(stage.stash) for stage in stages],
        "receives": [size_text(stage.boundary) for stage in stages],
    }
    if any(chosen.recompute):
        columns["recomputes"] = ["yes" if flag else "no" for flag in chosen.recompute]
    return {**columns, "F + B": [_passes(stage.forward, stage.backward) for stage in stages]}


def _caveats(job: Job, profile: Profile, chosen: Plan) -> List[str]:
    lines, devices = [], len(set(chosen.devices))
    if not profile.measured:
        lines.append("These are rough estimates from the tensors' shapes, for one CPU core to each device.")
        if can_measure():
            lines[-1] += " --measure times the layers."
            lines[-1] += " So does train, and it may cut elsewhere." if is_auto(job.model.config) else ""
    if profile.cores and devices > profile.cores:
        lines.append(
            f"The {devices} devices share {profile.cores} cores. The step time allows for that; the picture does not."
        )
    return lines


def _simulated(prediction: Prediction, chosen: Plan, count: int, update: float) -> Step:
    costs = [Costs(one.forward, one.backward - one.weight_gradient, one.weight_gradient) for one in prediction.stages]
    first = prediction.stages[0]  # No stage waits for it, so all of its backward pass is the weight gradient.
    costs[0] = Costs(first.forward, 0.0, first.backward)
    simulation = simulate(build_schedule(chosen.schedule, chosen.devices, count), costs)
    return Step(simulation.spans, simulation.step_time + update)


def _measured_passes(step: Step, stage: int) -> str:
    own = [(action.kind, end - start) for action, (start, end) in step.spans.items() if action.stage == stage]
    medians = {one: statistics.median([time for kind, time in own if kind is one] or [0]) for one in Kind}
    return _passes(medians.pop(Kind.F), sum(medians.values()))


def _passes(forward: float, backward: float) -> str:
    return f"{1e3 * forward:,.2f} + {1e3 * backward:,.2f} ms"


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1e3 * seconds:.1f} ms"
