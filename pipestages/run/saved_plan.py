"""`pipeline_splits: auto`: finds a model's plan once, and keeps it in the run's folder."""

import dataclasses
import json
import logging
from typing import Any, Dict, List, Mapping, Optional

from pipestages import cluster
from pipestages.base import values
from pipestages.base.documents import read_mapping
from pipestages.base.filesystem.paths import AnyPath, as_path
from pipestages.base.notices import report_once
from pipestages.config.keys import Role, is_auto, left_to_planner
from pipestages.core.backends import ENGINE, choose_backend
from pipestages.errors import UserError
from pipestages.planner.choice import choose_plan, limits_for
from pipestages.planner.costs.estimate import estimate
from pipestages.planner.costs.profiler import can_measure, measure, profiling_options, profiling_schedule
from pipestages.planner.search.plans import LayerCost, Plan, Profile
from pipestages.run.model import Mode, Model
from pipestages.run.runner import Runner, data_faults_explained, fresh_graph
from pipestages.run.storage import folder
from pipestages.schedule import PipelineSchedule

SAVED_PLAN = "cuts.json"
TRIAL_RATE = 1e-6  # for steps that are only timed
# A quick look measures only what takes seconds and fits on any machine.
_QUICK_SECONDS, _QUICK_BYTES = 0.25, 1e9
_LIMITS = ("shards", "device_memory", "pipeline_schedule", "enable_recomputation")

_logger = logging.getLogger(__name__)


def ensure_plan(
    model: Model, run: Optional[AnyPath] = None, save: bool = False, quick: bool = False
) -> Optional[Profile]:
    """Gives an `auto` model its plan, the one saved in `run` or else a new one, and returns the profile behind it."""
    config = model.config
    if not is_auto(config):
        if config.get("device_memory") is not None:
            report_once("device_memory has no effect unless pipeline_splits is auto.")
        return None
    profile = load_plan(model, run)
    if profile is None:
        _logger.info("Profiling the layers, to choose the cuts.")
        profile = profile_model(model, quick)
        with fresh_graph(config):
            count = simulated_count(Runner(model, Mode.TRAIN))
        model.plan = choose_plan(profile, count, limits_for(*_limits(model).values()))
    assert model.plan is not None
    if model.plan.gap:
        _logger.info(
            "There are too many cuts to simulate all: a plan up to %.1f%% faster may exist.", 100 * model.plan.gap
        )
    # Training would measure, so an estimate must not bind it.
    if save and run is not None and (profile.measured or not can_measure()):
        saved = {**dataclasses.asdict(model.plan), "schedule": model.plan.schedule.name}
        costs = {name: value for name, value in dataclasses.asdict(profile).items() if name != "connection"}
        content = {"plan": saved, "settings": _settings(model), "profile": costs}
        folder.write_json(run / SAVED_PLAN, content)
    return profile


def load_plan(model: Model, run: Optional[AnyPath]) -> Optional[Profile]:
    """Gives an `auto` model the plan that was saved for its settings, if there is one."""
    places = [as_path(place) / SAVED_PLAN for place in (run, model.config["restore_dir"]) if place]
    path = next((path for path in places if path.is_file()), None)
    if path is None or not is_auto(model.config):
        return None
    try:
        saved = read_mapping(path)
        if values.integer()(saved["format_version"]) != folder.FORMAT_VERSION:
            raise ValueError(f"its format_version is {saved['format_version']}")
        changed = [name for name, value in _settings(model).items() if saved["settings"].get(name, value) != value]
        plan, profile = _plan(saved["plan"]), _profile(saved["profile"])
        if [name for stage in plan.stages for name in stage] != [layer.name for layer in profile.layers]:
            raise ValueError("its stages do not hold its layers, each once and in order")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UserError(f"The saved plan {path} cannot be used: {reason}. Delete it to plan afresh.") from None
    if changed:
        _logger.info("The plan in %s was made for another %s.", path, ", ".join(changed))
        return None
    _logger.info("Using the plan in %s.", path)
    model.plan = plan
    return profile


def profile_model(model: Model, quick: bool = False) -> Profile:
    """The costs of the model's present stages. If `quick`, it reads no data, and only estimates a large model."""
    with fresh_graph(model.config):
        if not all(map(callable, Runner(model, Mode.TRAIN).program.stages)):
            raise UserError("The planner cannot profile a stage of several concurrent functions.")
    if quick or not can_measure():
        model = type(model)(model.config.replace(generated_data=True))
        profile = _estimate(type(model)(model.config.replace(**model.estimate_settings)))
        seconds = sum(layer.forward + layer.backward for layer in profile.layers)
        size = sum(layer.state + layer.stash for layer in profile.layers)
        if seconds > _QUICK_SECONDS or size > _QUICK_BYTES or not can_measure():
            return profile
    schedules = limits_for(*_limits(model).values()).schedules if is_auto(model.config) else None
    with cluster.using(None), fresh_graph(model.config), data_faults_explained():  # each layer is timed in this process
        runner = Runner(model, Mode.TRAIN)
        names = _names(model, runner)
        runner.options.update(profiling_options(len(set(runner.program.device_mapping or names))))
        if schedules:
            runner.options["pipeline_schedule"] = profiling_schedule(schedules)
        runner.build(model.train_data(0))
        return measure(names, runner.outputs, runner.initializer, {runner.learning_rate: TRIAL_RATE})


def simulated_count(runner: Runner) -> int:
    """The micro-batches that a simulated step has. On the engine, replicas take turns on the same devices."""
    return runner.micro_batches_per_step if choose_backend() == ENGINE else runner.micro_batches_per_replica


def _estimate(model: Model) -> Profile:
    with fresh_graph(model.config):
        runner = Runner(model, Mode.TRAIN)
        return estimate(_names(model, runner), runner.program.stages, runner.program.inputs, model.train_data(0))


def _names(model: Model, runner: Runner) -> List[str]:
    if not is_auto(model.config):
        return [f"stage {stage}" for stage in range(len(runner.program.stages))]
    layers = runner.program.layers
    if not layers or any(len(stage) != 1 for stage in layers):
        raise UserError(
            "pipeline_splits is auto, but the model cuts itself. Its `program` must use "
            "`self.automatic_assignment(layers)`, and give that assignment's stages as the Program's `layers`."
        )
    return [stage[0] for stage in layers]


def _limits(model: Model) -> Dict[str, Any]:
    """A schedule or a recomputation that the user has not set is left to the search."""
    config = model.config
    return {name: None if name in left_to_planner(config) else config[name] for name in _LIMITS}


def _settings(model: Model) -> Dict[str, Any]:
    """What a plan depends on."""
    names = [name for name in model.config.names(Role.RESULT) if name not in ("seed", "generated_data")]
    settings = {**{name: model.config[name] for name in names}, **_limits(model), "backend": choose_backend()}
    return json.loads(json.dumps(settings))


def _plan(saved: Mapping[str, Any]) -> Plan:
    stages = tuple(map(tuple, values.list_of(values.list_of(values.text))(saved["stages"])))
    devices, recompute = values.list_of(values.integer(0))(saved["devices"]), saved["recompute"]
    if not len(stages) == len(devices) == len(recompute) or not all(stages):
        raise ValueError("each stage needs layers, a device and a recompute flag")
    schedule, gap = PipelineSchedule.parse(saved["schedule"]), values.number(0)(saved["gap"])
    return Plan(stages, tuple(devices), schedule, tuple(map(values.boolean, recompute)), gap)


def _profile(saved: Mapping[str, Any]) -> Profile:
    def layer(row: Mapping[str, Any]) -> LayerCost:
        sizes = {key: values.integer(0)(row[key]) for key in ("stash", "boundary", "state", "parameters")}
        times = {key: seconds(row[key]) for key in ("forward", "backward", "weight_gradient")}
        return LayerCost(values.text(row["name"]), **times, **sizes)

    seconds = values.number(0)
    ties = tuple(map(tuple, values.list_of(values.list_of(values.integer(0)))(saved["ties"])))
    cores = None if saved["cores"] is None else values.integer(1)(saved["cores"])
    layers = tuple(map(layer, saved["layers"]))
    return Profile(layers, seconds(saved["update"]), ties, cores, values.boolean(saved["measured"]))
