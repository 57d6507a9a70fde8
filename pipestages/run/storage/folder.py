"""A run's output folder: its lock and its results file."""

import json
import math
import re
from pathlib import Path
from typing import Any, Callable, ContextManager, Dict, Mapping, Optional

from pipestages.base.filesystem.files import atomic_write, written_locally
from pipestages.base.filesystem.locks import exclusive
from pipestages.base.filesystem.paths import AnyPath
from pipestages.errors import UserError

RESULTS = "results.json"
FORMAT_VERSION = 1
_LOCK = ".lock"
_RUN_COMMANDS = ("train", "eval", "predict")


def locked(folder: AnyPath, setting: str = "--output") -> ContextManager[None]:
    """Makes `folder` and keeps other runs out of it, until the block or the process ends. `setting` named it."""
    unset = re.search(r"\$\{?([A-Za-z_]\w*)", str(folder))
    if unset and not folder.is_dir():
        raise UserError(f"The output folder is {folder}, but ${unset.group(1)} is not set. Set it, or give {setting}.")
    return exclusive(folder / _LOCK, folder, setting, stays=True)


def claimed(folder: AnyPath, *patterns: str) -> ContextManager[None]:
    """Locks `folder` for a command that will replace the files matching `patterns`. Refuses if they are not a run's."""
    command = read_results(folder).get("command")
    is_a_run = command in _RUN_COMMANDS or (command is None and any(folder.glob("ckpt-*/record.json")))
    if not is_a_run:
        # The lock file vouches for what a run leaves before its first checkpoint, which is never a results file.
        doubtful = [pattern for pattern in patterns if pattern == RESULTS or not (folder / _LOCK).exists()]
        for path in (path for pattern in doubtful for path in sorted(folder.glob(pattern))):
            raise UserError(f"{path} exists, and is not from a run of pipestages train. Choose another --output.")
    return locked(folder)


def write_json(path: AnyPath, content: Mapping[str, Any]) -> None:
    """Writes a versioned file, in which a number that is not finite becomes null."""
    with atomic_write(path) as file:
        json.dump({"format_version": FORMAT_VERSION, **strict_json(content)}, file, indent=2)
        file.write("\n")


def write_with(write: Callable[[Path], Optional[Path]], folder: AnyPath) -> Optional[str]:
    """Lets a model, which knows only local folders, write to `folder`. Returns where the file that it names now is."""
    with written_locally(folder) as local:
        written = write(local)
    return None if written is None else str(written).replace(str(local), str(folder), 1)


def read_results(folder: AnyPath) -> Dict[str, Any]:
    """What an earlier command reported in `folder`; empty if there is nothing readable."""
    try:
        results = json.loads((folder / RESULTS).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return results if isinstance(results, dict) and results.get("format_version") == FORMAT_VERSION else {}


def strict_json(value: Any) -> Any:
    """`value` with None for NaN and infinity, which JSON cannot spell."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
