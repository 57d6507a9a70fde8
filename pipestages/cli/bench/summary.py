"""From the measurements of a run to its record in results.json."""

import math
import statistics
from typing import Any, Dict, List, Mapping, Optional, Sequence

from pipestages.cli.bench.runs import Run, Status, spelt
from pipestages.run.model import Mode

Record = Dict[str, Any]

PERCENTILES = {"p50": 500, "p90": 900, "p99": 990, "p99.9": 999, "max": 1000}  # In thousandths, which are exact.
_PENDING = "pending"


def summarise(run: Run, measurements: Sequence[Mapping[str, Any]]) -> Record:
    """A run's record. One that failed has no figures, not even from the repeats before the failure."""
    waiting = run.status is Status.OK and not measurements
    record = {
        "name": run.name,
        "status": _PENDING if waiting else run.status.value,
        "reason": run.reason,
        "entry": run.entry,
        "parameters": {key: spelt(value) for key, value in run.parameters.items()},
        "description": run.description,
        "mode": run.mode.value,
    }
    if run.status is Status.OK and measurements:
        record.update(_figures(measurements, inference=run.mode is not Mode.TRAIN))
    return {**record, "config": run.config}


def measured(records: Sequence[Record]) -> List[Record]:
    return [record for record in records if record["status"] == Status.OK.value]


def _figures(measurements: Sequence[Mapping[str, Any]], inference: bool) -> Record:
    def each(name: str) -> List[Any]:
        return [measurement[name] for measurement in measurements]

    last, rates = measurements[-1], each("samples_per_second")
    return {
        "samples_per_second": statistics.median(rates),
        "spread": _spread(rates),
        "latency_ms": _latency([call for calls in each("call_seconds") for call in calls]) if inference else None,
        "compile_seconds": statistics.median(each("compile_seconds")),
        "warmup_seconds": statistics.median(each("warmup_seconds")),
        "peak_memory_bytes": max(each("peak_memory_bytes")),
        **{name: last[name] for name in ("metrics", "global_batch_size", "steps", "backend", "tensorflow")},
        "repeats": list(measurements),
    }


def _spread(rates: Sequence[float]) -> Optional[Dict[str, float]]:
    return {"min": min(rates), "max": max(rates), "stdev": statistics.stdev(rates)} if len(rates) > 1 else None


def _latency(seconds: Sequence[float]) -> Dict[str, float]:
    """Percentiles by nearest rank, so that each is the time of a real step."""
    ordered = sorted(1000 * call for call in seconds)
    ranks = {name: math.ceil(len(ordered) * share / 1000) for name, share in PERCENTILES.items()}
    return {"mean": statistics.mean(ordered), **{name: ordered[rank - 1] for name, rank in ranks.items()}}
