"""A step as a picture with one row for each device: in text, and as a PNG file."""

from pathlib import Path
from typing import Any, Mapping, Sequence

from pipestages.files import atomic_write
from pipestages.notices import report_once
from pipestages.run.trial import Step
from pipestages.schedule import Kind

_COLUMNS = 100
_COLOURS = {"forward": "#9cc3e6", "backward": "#2f6aa3", "update": "#e0a340"}
_INK = "#222222"


def as_text(step: Step, devices: Sequence[int]) -> str:
    """f is a forward pass, B a backward pass, U the update, and a dot is waiting."""
    rows = {device: ["."] * _COLUMNS for device in sorted(set(devices))}
    marks = [(devices[a.stage], "f" if a.kind is Kind.F else "B", span) for a, span in step.spans.items()]
    for device, mark, span in marks + [(device, "U", step.update) for device in rows]:
        start, end = (round(_COLUMNS * moment / (step.end or 1)) for moment in span)
        rows[device][start:end] = mark * (end - start)
    return "\n".join(f"device {device:<2} {''.join(row)}" for device, row in rows.items())


def draw(path: Path, steps: Mapping[str, Step], devices: Sequence[int]) -> bool:
    """Draws each step under its title, on one time axis. Returns whether it could: that needs matplotlib."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
    except ImportError:
        report_once(f"{path.name} is not drawn, because matplotlib is missing: pip install 'pipestages[plots]'.")
        return False
    rows, end = sorted(set(devices)), 1e3 * max(step.end for step in steps.values()) or 1
    picture = Figure(figsize=(11, 0.5 + len(steps) * (0.55 + 0.36 * len(rows))), dpi=130, constrained_layout=True)
    panels = picture.subplots(len(steps), 1, sharex=True, squeeze=False)[:, 0]
    for axes, (title, step) in zip(panels, steps.items()):
        _draw_step(axes, step, [rows.index(device) for device in devices], end)
        axes.set(xlim=(0, end), ylim=(len(rows) - 0.5, -0.5), yticks=range(len(rows)))
        axes.set_yticklabels([f"device {device}" for device in rows])
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(left=False, labelsize=9)
        for side in ("top", "right", "left"):
            axes.spines[side].set_visible(False)
    panels[-1].set_xlabel("milliseconds", fontsize=9)
    legend = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    panels[0].legend(
        handles=legend, ncol=3, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0, frameon=False, fontsize=9
    )
    with atomic_write(path, "wb") as file:
        picture.savefig(file, format="png")
    return True


def _draw_step(axes: Any, step: Step, row_of_stage: Sequence[int], end: float) -> None:
    bars = [
        (row_of_stage[action.stage], "forward" if action.kind is Kind.F else "backward", str(action.micro_batch), span)
        for action, span in step.spans.items()
    ]
    for row, name, label, span in bars + [(row, "update", "", step.update) for row in set(row_of_stage)]:
        start, length = 1e3 * span[0], 1e3 * (span[1] - span[0])
        axes.broken_barh([(start, length)], (row - 0.4, 0.8), color=_COLOURS[name], edgecolor="white", linewidth=0.6)
        if label and length > 0.007 * len(label) * end:
            ink = "white" if name == "backward" else _INK
            axes.text(start + length / 2, row, label, ha="center", va="center", fontsize=7, color=ink)
