"""Ratios against an earlier result."""

import json
import math
from typing import Any, Dict, Mapping, Optional

from pipestages.base.filesystem.files import read_text
from pipestages.base.filesystem.paths import as_path
from pipestages.cli.bench.summary import Record, measured
from pipestages.errors import UserError
from pipestages.run.storage import folder

COMMAND = "bench"


def read_earlier(source: str) -> Dict[str, Record]:
    """The measured runs in an output folder or a results file, by name."""
    path = as_path(source)
    path = path / folder.RESULTS if path.is_dir() else path
    text = read_text(path)
    try:
        results = json.loads(text)
        if results["command"] != COMMAND:
            raise ValueError
        version = results["format_version"]
        if version == folder.FORMAT_VERSION:
            return {record["name"]: _checked(record) for record in measured(results["runs"])}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise UserError(f"--compare: {path} is not an intact results.json of `pipestages bench`.") from None
    raise UserError(f"--compare: {path} has format version {version!r}; this release reads {folder.FORMAT_VERSION}.")


def compare(now: Record, earlier: Optional[Record]) -> Optional[Dict[str, Any]]:
    """This run's figures over the earlier one's, or None unless both were measured in the same mode."""
    if earlier is None or not measured([now]) or earlier["mode"] != now["mode"]:
        return None
    before, after = _figures(earlier), _figures(now)
    config = json.loads(json.dumps(now["config"]))  # As the earlier one was stored: tuples are lists, and keys text.
    return {
        **{name: after[name] / before[name] for name in after if name in before},
        "within_spread": _overlap(now["spread"], earlier["spread"]),
        "changed_keys": [key for key, value in config.items() if earlier["config"].get(key, value) != value],
    }


def _figures(record: Record) -> Dict[str, float]:
    figures = {name: record[name] for name in ("samples_per_second", "compile_seconds", "peak_memory_bytes")}
    return {**figures, "latency_p50": record["latency_ms"]["p50"]} if record["latency_ms"] else figures


def _checked(record: Record) -> Record:
    """Tries all that `compare` will read, so that a damaged file is refused before the runs and not after them."""
    spread = [record["spread"]["min"], record["spread"]["max"]] if record["spread"] else []
    if not all(math.isfinite(figure) and figure > 0 for figure in (*_figures(record).values(), *spread)):
        raise ValueError
    return {**record, "mode": record["mode"], "config": dict(record["config"])}


def _overlap(one: Optional[Mapping[str, float]], other: Optional[Mapping[str, float]]) -> Optional[bool]:
    return one["min"] <= other["max"] and other["min"] <= one["max"] if one and other else None
