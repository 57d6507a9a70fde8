"""A step as a picture with one row for each device: in text, and as a PNG file."""

from dataclasses import dataclass
from typing import Any, Dict, List, Mapping, NamedTuple, Sequence

from pipestages.base.filesystem.files import atomic_write
from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.optional import new_figure, require
from pipestages.planner.costs.timeline import Span
from pipestages.schedule import Action, Kind

_COLUMNS = 100


@dataclass(frozen=True)
class Step:
    """When each action of a step ran and when the step ended, in seconds."""

    spans: Dict[Action, Span]
    end: float

    @property
    def update(self) -> Span:
        return max(end for _, end in self.spans.values()), self.end


class _Look(NamedTuple):
    mark: str
    name: str
    colour: str
    ink: str = "#222222"


_LOOKS = {
    Kind.F: _Look("f", "forward", "#9cc3e6"),
    Kind.BW: _Look("B", "backward", "#2f6aa3", "white"),
    Kind.B: _Look("B", "input gradient", "#2f6aa3", "white"),
    Kind.W: _Look("w", "weight gradient", "#8fcbaa"),
}
_UPDATE = _Look("U", "update", "#e0a340")


def key(step: Step) -> str:
    """What the marks of `as_text` mean."""
    return ", ".join(f"{look.mark} {look.name}" for look in _looks(step))


def as_text(step: Step, devices: Sequence[int]) -> str:
    """The step as a line of text for each device. A dot is idle time."""
    rows = {device: ["."] * _COLUMNS for device in sorted(set(devices))}
    marks = [(devices[a.stage], _LOOKS[a.kind].mark, span) for a, span in step.spans.items()]
    for device, mark, span in marks + [(device, _UPDATE.mark, step.update) for device in rows]:
        start, end = (round(_COLUMNS * moment / (step.end or 1)) for moment in span)
        rows[device][start:end] = mark * (end - start)
    return "\n".join(f"device {device:<2} {''.join(row)}" for device, row in rows.items())


def draw(path: AnyPath, steps: Mapping[str, Step], devices: Sequence[int]) -> bool:
    """Draws each step under its title, on one time axis. Returns whether it could: that needs matplotlib."""
    rows, end = sorted(set(devices)), 1e3 * max(step.end for step in steps.values()) or 1
    size = (11, 0.5 + len(steps) * (0.55 + 0.36 * len(rows)))
    picture = new_figure(path.name, figsize=size, dpi=130, constrained_layout=True)
    if picture is None:
        return False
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
    patch = require("matplotlib.patches").Patch
    legend = [patch(color=look.colour, label=look.name) for look in _looks(next(iter(steps.values())))]
    panels[0].legend(
        handles=legend, ncol=4, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0, frameon=False, fontsize=9
    )
    with atomic_write(path, "wb") as file:
        picture.savefig(file, format="png")
    return True


def _looks(step: Step) -> List[_Look]:
    kinds = {action.kind for action in step.spans}
    return [look for kind, look in _LOOKS.items() if kind in kinds] + [_UPDATE]


def _draw_step(axes: Any, step: Step, row_of_stage: Sequence[int], end: float) -> None:
    bars = [
        (row_of_stage[action.stage], _LOOKS[action.kind], str(action.micro_batch), span)
        for action, span in step.spans.items()
    ]
    for row, look, label, span in bars + [(row, _UPDATE, "", step.update) for row in set(row_of_stage)]:
        start, length = 1e3 * span[0], 1e3 * (span[1] - span[0])
        axes.broken_barh([(start, length)], (row - 0.4, 0.8), color=look.colour, edgecolor="white", linewidth=0.6)
        if label and length > 0.007 * len(label) * end:
            axes.text(start + length / 2, row, label, ha="center", va="center", fontsize=7, color=look.ink)
