"""A benchmark file as a list of runs."""

import collections
import os
from pathlib import Path
from typing import Any, Dict, List

from pipestages.base import values
from pipestages.base.documents import normal_spelling, read_mapping
from pipestages.base.text import one_line
from pipestages.cli.bench.files import graphcore
from pipestages.cli.bench.files.sweeps import MAX_RUNS, sweep
from pipestages.cli.bench.runs import TIMING_KEYS, Run, Settings, Status
from pipestages.config.checked import parse_layer
from pipestages.config.keys import Key
from pipestages.config.reader import find_config, read_settings
from pipestages.errors import UserError
from pipestages.run.model import Mode

_DEFAULTS = "defaults"


def _settings(value: Any) -> Dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected a mapping of config keys to values")
    return value


_KEYS = (
    Key("description", values.text),
    Key("config", values.path),
    Key("name", values.text),
    Key("mode", values.choice(*(mode.value for mode in Mode))),
    Key("set", _settings, aliases=("overrides",)),
    Key("sweep", sweep, aliases=("parameters",)),
    *TIMING_KEYS,
)


def read_runs(path: Path) -> List[Run]:
    """The runs of one of our files or of Graphcore's, in the file's order. Their configs are not yet checked."""
    entries = read_mapping(path, keep_repeats=True)
    if any(map(graphcore.has_command, entries.values())):
        runs = (run for name, entry in entries.items() for run in graphcore.translate(name, entry, path.parent))
    else:
        entries = read_mapping(path)  # Only Graphcore's files are excused for using a name twice.
        checked = {name: _check_entry(path, name, entry) for name, entry in entries.items()}
        defaults = [checked.pop(name) for name in entries if normal_spelling(name) == _DEFAULTS]
        runs = (run for name, entry in checked.items() for run in _expand(name, [*defaults, entry], path.parent))
    found = [run for _, run in zip(range(MAX_RUNS + 1), runs)]
    if not 0 < len(found) <= MAX_RUNS:
        count = "more" if found else "none"
        raise UserError(f"A benchmark file holds from 1 to {MAX_RUNS:,} runs, but {path} has {count}.")
    for name, count_of_name in collections.Counter(run.name for run in found).items():
        if count_of_name > 1:
            raise UserError(f"{path} has the run {name} twice. Keep one, and use `repeats` to measure it again.")
    return found


def _check_entry(path: Path, name: str, entry: Any) -> Dict[str, Any]:
    if not isinstance(entry, dict):
        raise UserError(
            f"{path}: {name!r} is not an entry. A benchmark file maps names to entries, such as "
            f"`small: {{config: digits, steps: 10}}`, and what they share goes in the entry `{_DEFAULTS}`."
        )
    try:
        checked = parse_layer({key.name: key for key in _KEYS}, entry)
    except UserError as error:
        hint = " Keys of the model's config go under `set`." if str(error).startswith("Unknown key") else ""
        raise UserError(f"{path}, entry {name!r}: {error}{hint}") from None
    return {key: value for key, value in checked.items() if value is not None}


def _expand(name: str, parts: List[Settings], folder: Path) -> List[Run]:
    """The runs of an entry. A key of a later part replaces that of an earlier one, but each part's `set` applies."""
    entry = {key: value for part in parts for key, value in part.items()}
    description, mode = one_line(entry.get("description", "")), Mode(entry.get("mode", "train"))
    runs = []
    try:
        base, fault = _base_config(entry, folder), None
    except UserError as error:
        base, fault = {}, error
    for point in entry.get("sweep", [{}]):
        run = Run(name, point, description, mode, layers=(base,))
        for part in parts:
            run = run.overridden(part.get("set", {})).timed(part)
        runs.append(run.ended(Status.FAILED, fault) if fault else run.overridden(point))
    return runs


def _base_config(entry: Settings, folder: Path) -> Settings:
    if "config" not in entry:
        if "name" in entry:
            raise UserError("`name` picks an entry of a config file, but there is no `config`.")
        return {}
    beside = folder / entry["config"]
    return read_settings(beside if os.path.isfile(beside) else find_config(entry["config"]), entry.get("name"))
