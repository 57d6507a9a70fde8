"""The output folder of a benchmark: results.json, results.csv and the logs."""

import csv
import datetime
import itertools
import os
import platform
import re
from pathlib import Path
from typing import Any, Dict, Optional, Sequence

import pipestages
from pipestages.base.filesystem.files import atomic_write
from pipestages.base.filesystem.paths import AnyPath, as_path
from pipestages.cli.bench.comparison import COMMAND
from pipestages.cli.bench.summary import Record
from pipestages.errors import UserError
from pipestages.run.storage import folder

CSV = "results.csv"
CHART = "throughput.png"
LOGS = "logs"

_FIRST_COLUMNS = ("name", "status", "mode", "samples_per_second", "spread.min", "spread.max", "reason")
_NOT_IN_CSV = ("config", "repeats")


def choose_folder(requested: Optional[str], file: Path) -> AnyPath:
    """The folder asked for, or else one that does not exist yet."""
    if requested:
        return as_path(os.path.expanduser(requested))
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(path for path in (Path("runs", f"bench-{file.stem}{end}") for end in endings) if not path.exists())


def claim(output: AnyPath, overwrite: bool) -> None:
    """Readies the locked folder. Of what it holds, only an earlier benchmark is removed, and only if `overwrite`."""
    taken = [
        name for name in (folder.RESULTS, CSV, CHART, LOGS) if (output / name).exists() or (output / name).is_symlink()
    ]
    if taken and folder.read_results(output).get("command") != COMMAND:
        raise UserError(f"{output / taken[0]} exists, and is not from a benchmark. Choose another --output.")
    if taken and not overwrite:
        raise UserError(f"{output} holds an earlier benchmark. Choose another --output, or add --overwrite.")
    for path in (*output.glob(CHART), *output.glob(f"{LOGS}/[0-9]*-*.log")):
        path.unlink()


def log_file(output: AnyPath, number: int, name: str) -> AnyPath:
    """The path of a run's log. Its name comes from the benchmark file, and must not lead out of the folder."""
    (output / LOGS).mkdir(exist_ok=True)
    return output / LOGS / f"{number}-{re.sub(r'[^A-Za-z0-9_=-]+', '_', name)[:100]}.log"


def write_results(output: AnyPath, records: Sequence[Record], **details: Any) -> None:
    machine = {"system": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
    written = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    about = {"command": COMMAND, **details, "written": written, "pipestages": pipestages.__version__}
    folder.write_json(output / folder.RESULTS, {**about, "machine": machine, "runs": records})
    rows = [_flatten({key: value for key, value in record.items() if key not in _NOT_IN_CSV}) for record in records]
    columns = [*_FIRST_COLUMNS, *sorted({key for row in rows for key in row}.difference(_FIRST_COLUMNS))]
    with atomic_write(output / CSV) as file:
        writer = csv.writer(file)
        writer.writerow([*map(_inert, columns), "format_version"])
        writer.writerows([*(_inert(row.get(key)) for key in columns), folder.FORMAT_VERSION] for row in rows)


def _flatten(record: Record, prefix: str = "") -> Dict[str, Any]:
    flat: Dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}."))
        elif value is not None:
            flat[prefix + key] = " ".join(value) if isinstance(value, list) else value
    return flat


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe.

    So does text after a semicolon or a tab, where a spreadsheet that is set to another separator starts a new cell.
    """
    return re.sub(r"(^|[;\t])(?=[\s\"]*[=+\-@])", r"\1'", cell) if isinstance(cell, str) else cell
