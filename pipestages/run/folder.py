"""A run's output folder: its lock and its results file."""

import contextlib
import fcntl
import json
import math
from pathlib import Path
from typing import Any, Dict, Iterator, Mapping

from pipestages.errors import UserError
from pipestages.files import atomic_write

RESULTS = "results.json"
FORMAT_VERSION = 1


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other runs out of it. The system drops the lock however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"Cannot write to the folder {folder}: {reason}. Choose another --output.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {folder}. Wait for it, or choose another --output.") from None
        yield


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes a versioned file, in which a number that is not finite becomes null."""
    with atomic_write(path) as file:
        json.dump({"format_version": FORMAT_VERSION, **strict_json(content)}, file, indent=2)
        file.write("\n")


def read_results(folder: Path) -> Dict[str, Any]:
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
