"""A benchmark's runs and their timing."""

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any, Mapping, Optional, Tuple

from pipestages.base import values
from pipestages.base.documents import normal_spelling
from pipestages.base.text import one_line
from pipestages.config.keys import Key
from pipestages.run.model import Mode

Settings = Mapping[str, Any]

TIMING_KEYS = (
    Key("steps", values.integer(1, 10**6)),
    Key("warmup_steps", values.integer(0, 10**6)),
    Key("repeats", values.integer(1, 1000)),
    Key("timeout", values.number(0)),
)
DEFAULT_STEPS = 20
_LENGTH_KEYS = {"num_train_steps", "iterations"}


class Status(enum.Enum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Timing:
    """How a run is measured.

    Attributes:
        steps: the timed steps. None leaves the length to `num_train_steps`, which counts the untimed steps too.
        warmup_steps: the untimed steps after the first, which compiles.
        repeats: how many processes measure the run.
        timeout: the seconds that each of them may take; 0 sets no limit.
    """

    steps: Optional[int] = DEFAULT_STEPS
    warmup_steps: int = 2
    repeats: int = 3
    timeout: float = 0.0


@dataclass(frozen=True)
class Run:
    """One row of the table.

    Attributes:
        entry: the name of the entry that it comes from.
        parameters: its place in the entry's sweep.
        layers: raw config settings, of which a later one overrides an earlier one.
        translated: whether it comes from one of Graphcore's commands.
        unused: the flags of that command that have no effect here.
        reason: why it failed or was skipped.
        config: the resolved config, once the run is checked.
    """

    entry: str
    parameters: Settings = field(default_factory=dict)
    description: str = ""
    mode: Mode = Mode.TRAIN
    layers: Tuple[Settings, ...] = ()
    timing: Timing = Timing()
    translated: bool = False
    unused: Tuple[str, ...] = ()
    status: Status = Status.OK
    reason: str = ""
    config: Settings = field(default_factory=dict)

    @property
    def name(self) -> str:
        point = ",".join(f"{key}={spelt(value)}" for key, value in self.parameters.items())
        return one_line(f"{self.entry}/{point}" if point else self.entry)

    def overridden(self, *layers: Settings) -> "Run":
        """A copy with more config settings. One that gives `num_train_steps` sets the run's length."""
        run = dataclasses.replace(self, layers=(*self.layers, *layers))
        sets_length = any(normal_spelling(key) in _LENGTH_KEYS for layer in layers for key in layer)
        return dataclasses.replace(run, timing=dataclasses.replace(run.timing, steps=None)) if sets_length else run

    def timed(self, settings: Settings) -> "Run":
        """A copy with those of the checked `settings` that are about timing."""
        given = {key.name: settings[key.name] for key in TIMING_KEYS if settings.get(key.name) is not None}
        return dataclasses.replace(self, timing=dataclasses.replace(self.timing, **given))

    def ended(self, status: Status, reason: object) -> "Run":
        return dataclasses.replace(self, status=status, reason=one_line(str(reason)))


def spelt(value: Any) -> str:
    """A raw value, much as a file would have it."""
    if isinstance(value, list):
        return f"[{','.join(map(spelt, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelt(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else one_line(str(value))
