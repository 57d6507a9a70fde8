"""Translates the entries of Graphcore's benchmarks.yml files into runs."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Optional

from pipestages.base import values
from pipestages.base.documents import normal_spelling
from pipestages.base.notices import report_once
from pipestages.base.text import one_line
from pipestages.cli.bench.files.shell_words import Command, parse_command
from pipestages.cli.bench.files.sweeps import sweep
from pipestages.cli.bench.runs import Run, Settings, Status
from pipestages.config.reader import read_settings
from pipestages.errors import UserError
from pipestages.run.job import find_model, model_name
from pipestages.run.model import Mode


@dataclass(frozen=True)
class _Script:
    """What one of Graphcore's scripts does.

    Attributes:
        mode: None where the flags choose it.
        model: that which the script assumes. BERT's configs are recognised, and naming it would change their meaning.
        count: the micro-batches in a step, where the script's own setting means something else.
    """

    mode: Optional[Mode]
    model: Optional[str] = None
    count: Optional[int] = None


# The two that serve requests report the latency of one micro-batch, so a step carries just one.
_SCRIPTS = {
    "run_pretraining.py": _Script(Mode.TRAIN),
    "run_squad.py": _Script(None),
    "run_classifier.py": _Script(None),
    "run_squad_runtime.py": _Script(Mode.PREDICT, count=1),
    "train.py": _Script(Mode.TRAIN, "resnet"),
    "validation.py": _Script(Mode.EVAL, "resnet", count=8),
    "inference_embedded.py": _Script(Mode.PREDICT, "resnet", count=1),
}
_MODE_FLAGS = {"do_training": Mode.TRAIN, "do_eval": Mode.EVAL, "do_evaluation": Mode.EVAL, "do_predict": Mode.PREDICT}
_RENAMED = {"batch_size": "micro_batch_size", "num_iter": "num_train_steps", "restore_path": "init_checkpoint"}
# These say where logs go, how often a script measures, or how it drives Graphcore's runtime.
_DROPPED = """
    wandb wandb_name log_dir logs_path repeat embedded_runtime num_inference_thread tmp_execs no_dataset_cache
"""
_NAMED_CONFIGS = "configs.yml"


def has_command(entry: Any) -> bool:
    return isinstance(entry, dict) and "cmd" in map(normal_spelling, entry)


def translate(name: str, entry: Any, folder: Path) -> List[Run]:
    """The runs of an entry of the file in `folder`. An entry without a command only carries anchors, and has none."""
    if not has_command(entry):
        ours = isinstance(entry, dict) and {"config", "set"}.intersection(map(normal_spelling, entry))
        return [Run(name).ended(Status.SKIPPED, "It has no cmd, and so belongs in a file of its own.")] if ours else []
    report_once(
        "Graphcore's commands are translated into runs. Their env, data and output keys are not used: "
        "the figures are measured directly, and not read from a log."
    )
    entry = {normal_spelling(key): value for key, value in entry.items()}
    run = Run(name, description=one_line(str(entry.get("description") or "")), translated=True)
    try:
        points = sweep(entry["parameters"]) if entry.get("parameters") else [{}]
    except ValueError as error:
        return [run.ended(Status.SKIPPED, f"parameters: {error}.")]
    # The working folder comes first; a copy of the file may also have been put beside its configs.
    folders = [folder / str(entry.get("location") or ""), folder]
    runs = [_translate(dataclasses.replace(run, parameters=point), str(entry["cmd"]), folders) for point in points]
    return _named_briefly(runs) if isinstance(entry.get("parameters"), list) else runs


def _named_briefly(runs: List[Run]) -> List[Run]:
    """Names a table's runs by its first column, if that tells them apart: whole rows hold long paths."""
    brief = [dataclasses.replace(run, parameters=dict(list(run.parameters.items())[:1])) for run in runs]
    return brief if len({run.name for run in brief}) == len(runs) else runs


def _translate(run: Run, text: str, folders: List[Path]) -> Run:
    try:
        command = parse_command(text, run.parameters)
        if command.script not in _SCRIPTS:
            raise UserError(f"There is no counterpart of {command.script}, only of {', '.join(_SCRIPTS)}.")
        script = _SCRIPTS[command.script]
        base = _base_config(command, script, folders)
        keys = _model_keys(base, command.flags)
        mode = script.mode or _chosen_mode({**base, **command.flags})
    except UserError as error:
        return run.ended(Status.SKIPPED, error)
    unused = tuple("--" + name.replace("_", "-") for name in command.flags if name in _DROPPED.split())
    run = dataclasses.replace(run, mode=mode, unused=unused, layers=(_located(base, keys, folders),))
    run = run.overridden(_located(_settings(command, keys), keys, folders))
    if command.replicas is not None:
        run = run.overridden({"replicas": command.replicas})
    return run.overridden({"gradient_accumulation_count": script.count}) if script.count else run


def _base_config(command: Command, script: _Script, folders: List[Path]) -> Settings:
    """BERT's scripts take a file as --config, and the others the name of an entry in configs.yml."""
    assumed = {"model": script.model} if script.model else {}
    if "config" not in command.flags:
        return assumed
    config = os.path.expandvars(str(command.flags["config"]))
    file, entry = (_NAMED_CONFIGS, config) if script.model else (config, None)
    path = next((folder / file for folder in folders if os.path.isfile(folder / file)), None)
    if path is None:
        raise UserError(f"Its config, {file}, is not in {folders[0]}.")
    return {**assumed, **read_settings(path, entry)}


def _model_keys(base: Settings, flags: Settings) -> Dict[str, values.ValueType]:
    name = model_name({**base, **flags})
    if ":" in name:
        raise UserError(f"The model {name!r} would import a module, and these commands are only data.")
    try:
        return {normal_spelling(key.name): key.type for key in find_model(name).keys}
    except UserError:
        raise UserError(f"The model {name!r} is not supported.") from None


def _chosen_mode(settings: Settings) -> Mode:
    chosen = (mode for flag, mode in _MODE_FLAGS.items() if str(settings.get(flag)).lower() == "true")
    return next(chosen, Mode.TRAIN)


def _settings(command: Command, keys: Settings) -> Dict[str, Any]:
    settings = {}
    for name, value in command.flags.items():
        if name == "config" or name in _DROPPED.split() or name in _MODE_FLAGS:
            continue
        if name.startswith("no_") and name not in keys and value is True:
            name, value = name[len("no_") :], False
        settings[_RENAMED.get(name, name)] = os.path.expandvars(value) if isinstance(value, str) else value
    return settings


def _located(settings: Settings, keys: Settings, folders: List[Path]) -> Settings:
    """Relative paths start from the entry's working folder, if they lead into something that is there."""
    located = dict(settings)
    for name, value in settings.items():
        is_path = name == "init_checkpoint" or keys.get(normal_spelling(name)) is values.path
        if is_path and isinstance(value, str) and Path(value).parts:
            homes = [folder for folder in folders if os.path.exists(folder / Path(value).parts[0])]
            located[name] = str(homes[0] / value) if homes else value
    return located
