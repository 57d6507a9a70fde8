"""The picture of a benchmark's throughput."""

import textwrap
import warnings
from typing import Any, Sequence

from pipestages.base.filesystem.files import atomic_write
from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.optional import new_figure
from pipestages.cli.bench.runs import Status
from pipestages.cli.bench.summary import Record, measured
from pipestages.cli.bench.tables import figure

_MOST_BARS = 100
_BAR, _INK, _FAILURE = "#7fa8d1", "#222222", "#b3261e"


def draw_chart(path: AnyPath, title: str, records: Sequence[Record]) -> None:
    """Draws a bar for each run, with its spread and the earlier result, if matplotlib is installed."""
    records = [record for record in records if record["status"] != Status.SKIPPED.value]
    if len(records) > _MOST_BARS:
        title, records = f"{title}: the first {_MOST_BARS} of {len(records)} runs", records[:_MOST_BARS]
    picture = new_figure(path.name, figsize=(7, 0.6 + 0.45 * len(records)), dpi=120)
    if picture is None:
        return
    axes = picture.subplots()
    for place, record in enumerate(records):
        _draw_run(axes, place, record)
    axes.set_yticks(range(len(records)))
    axes.set_yticklabels([_plain(record["name"]) for record in records], fontsize=9)
    axes.set(title=_plain(title), xlabel="samples per second", ylim=(len(records) - 0.5, -0.5))
    axes.set_xlim(0, 1.2 * axes.get_xlim()[1])  # Room for the labels.
    for side in ("top", "right"):
        axes.spines[side].set_visible(False)
    marks = {label: handle for handle, label in zip(*axes.get_legend_handles_labels())}
    if marks:
        axes.legend(marks.values(), marks, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    with atomic_write(path, "wb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name in a script that the font lacks.
        picture.savefig(file, format="png", bbox_inches="tight")


def _draw_run(axes: Any, place: int, record: Record) -> None:
    label = {"xytext": (7, 0), "textcoords": "offset points", "va": "center", "fontsize": 9}
    if not measured([record]):
        axes.annotate(record["status"], (0, place), color=_FAILURE, **label)
        return
    rate, ends, text = record["samples_per_second"], [], figure(record["samples_per_second"])
    axes.barh(place, rate, height=0.6, color=_BAR, label="median")
    if record["spread"]:
        ends = [record["spread"]["min"], record["spread"]["max"]]
        axes.plot(ends, [place, place], "|-", color=_INK, linewidth=1, label="slowest to fastest repeat")
    if record.get("comparison"):
        ratio = record["comparison"]["samples_per_second"]
        axes.plot(rate / ratio, place, "D", color=_INK, markerfacecolor="white", markersize=5, label="earlier")
        ends, text = [*ends, rate / ratio], f"{text} ({ratio:.2f}x)"
    axes.annotate(text, (max([rate, *ends]), place), **label)


def _plain(text: str) -> str:
    """Escapes dollar signs, between which matplotlib would read a formula."""
    return textwrap.fill(text, 60, max_lines=2, placeholder="...").replace("$", r"\$")
