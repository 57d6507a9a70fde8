"""What `pipestages bench` prints."""

import collections
from typing import Any, Callable, Dict, List, Optional, Sequence

from pipestages.base.text import one_line, shorten, table
from pipestages.cli.bench.runs import Run, Status, spelt
from pipestages.cli.bench.summary import Record, measured

_ABSENT = "-"
_OVERLAP = "~"


def listing(runs: Sequence[Run], verbose: bool) -> str:
    """The runs that would be measured, with what they lay over their configs if `verbose`, and then the others."""
    header = ["run", "mode", "model", "micro-batch x count x replicas", "warm-up", "steps", "repeats"]
    rows = [_listed(run) + [_overrides(run)] * verbose for run in runs if run.status is Status.OK]
    left_out = [{"name": run.name, "status": run.status.value, "reason": run.reason} for run in runs if run.reason]
    return _join([table(header + ["settings"] * verbose, rows) if rows else "", *_reasons(left_out)])


def results_table(records: Sequence[Record]) -> str:
    """A row for each run that was not skipped, without the columns that no run has, and then the reasons."""
    shown = [record for record in records if record["status"] != Status.SKIPPED.value]
    rows = [_cells(record) for record in shown]
    header = [title for title in ("run", *_COLUMNS) if any(row.get(title) for row in rows)]
    body = table(header, [[row.get(title) or _ABSENT for title in header] for row in rows])
    return _join([body, *_comparison_notes(measured(records)), *_reasons(records)])


def figure(value: float) -> str:
    """Three digits or more, without an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def _listed(run: Run) -> List[Any]:
    batch = " x ".join(str(run.config[key]) for key in ("micro_batch_size", "gradient_accumulation_count", "replicas"))
    timing = run.timing
    return [run.name, run.mode.value, run.config["model"], batch, timing.warmup_steps, timing.steps, timing.repeats]


def _overrides(run: Run) -> str:
    settings = {key: value for layer in run.layers[1:] for key, value in layer.items()}
    return one_line(" ".join(f"{key}={spelt(value)}" for key, value in settings.items()))


def _ratio(name: str, marked: bool = False) -> Callable[[Record], Optional[str]]:
    def cell(record: Record) -> Optional[str]:
        ratios = record.get("comparison") or {}
        return f"{ratios[name]:.2f}x{_OVERLAP * (marked and bool(ratios['within_spread']))}" if name in ratios else None

    return cell


def _latency(name: str) -> Callable[[Record], Optional[str]]:
    return lambda record: record["latency_ms"] and figure(record["latency_ms"][name])


_COLUMNS: Dict[str, Callable[[Record], Optional[str]]] = {
    "batch": lambda record: f"{record['global_batch_size']:,}",
    "samples/s": lambda record: figure(record["samples_per_second"]),
    "spread": lambda record: record["spread"] and " to ".join(figure(record["spread"][end]) for end in ("min", "max")),
    "speed ratio": _ratio("samples_per_second", marked=True),
    "p50 ms": _latency("p50"),
    "p99 ms": _latency("p99"),
    "max ms": _latency("max"),
    "p50 ratio": _ratio("latency_p50"),
    "compile s": lambda record: figure(record["compile_seconds"]),
    "peak MiB": lambda record: figure(record["peak_memory_bytes"] / 2**20),
    "memory ratio": _ratio("peak_memory_bytes"),
    "loss": lambda record: f"{record['metrics']['loss']:.5g}" if "loss" in record["metrics"] else None,
}


def _cells(record: Record) -> Dict[str, Optional[str]]:
    if not measured([record]):
        return {"run": record["name"], "samples/s": record["status"]}
    return {"run": record["name"], **{title: cell(record) for title, cell in _COLUMNS.items()}}


def _comparison_notes(records: Sequence[Record]) -> List[str]:
    compared = {record["name"]: record["comparison"] for record in records if record.get("comparison")}
    notes = [
        f"{name} differs from the earlier run in {shorten(ratios['changed_keys'])}."
        for name, ratios in compared.items()
        if ratios["changed_keys"]
    ]
    if any(ratios["within_spread"] for ratios in compared.values()):
        notes.insert(0, f"{_OVERLAP} The two spreads overlap, so the difference may be noise.")
    return ["\n".join(notes)]


def _reasons(records: Sequence[Record]) -> List[str]:
    """Each reason once, above the runs that it holds for. Failures come last, where they are seen."""
    names = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record["status"] == Status.FAILED.value):
        if record["reason"]:
            names[f"{record['status'].capitalize()}: {record['reason']}"].append(record["name"])
    return ["\n  ".join([reason, *runs]) for reason, runs in names.items()]


def _join(paragraphs: Sequence[str]) -> str:
    return "\n\n".join(filter(None, paragraphs))
