"""Which layers form each stage, and which device each stage is on."""

import numbers
from dataclasses import dataclass
from typing import List, Optional, Sequence, Tuple

from pipestages.compose.layers import Layer, as_names, refuse_repeats
from pipestages.errors import UserError, suggest


@dataclass(frozen=True, init=False)
class Assignment:
    """Plain data: the names of each stage's layers, and each stage's logical device (by default its own)."""

    stages: Tuple[Tuple[str, ...], ...]
    devices: Tuple[int, ...]

    def __init__(self, stages: Sequence[Sequence[str]], devices: Optional[Sequence[int]] = None) -> None:
        object.__setattr__(self, "stages", tuple(as_names(stage) for stage in stages))
        object.__setattr__(self, "devices", _checked_devices(devices, len(self.stages)))
        if not self.stages:
            raise UserError("An assignment needs at least one stage.")
        if () in self.stages:
            raise UserError(f"Stage {self.stages.index(())} has no layers.")
        refuse_repeats((name for stage in self.stages for name in stage), "the assignment")

    @classmethod
    def unsplit(cls, layers: Sequence[Layer]) -> "Assignment":
        return cls([[layer.name for layer in layers]])

    @classmethod
    def one_per_stage(cls, layers: Sequence[Layer], devices: Optional[Sequence[int]] = None) -> "Assignment":
        return cls([[layer.name] for layer in layers], devices)

    @classmethod
    def split_before(
        cls, layers: Sequence[Layer], splits: Sequence[str], devices: Optional[Sequence[int]] = None
    ) -> "Assignment":
        """Each name in `splits` is the first layer of a new stage."""
        names = [layer.name for layer in layers]
        starts = [0]
        for split in as_names(splits):
            start = _position(split, names)
            if start == 0:
                raise UserError(f"A split before {split!r}, the first layer, would leave the first stage empty.")
            if start <= starts[-1]:
                raise UserError(
                    f"The split {split!r} does not come after {names[starts[-1]]!r}. "
                    "List each split once, in the model's order."
                )
            starts.append(start)
        return cls([names[start:end] for start, end in zip(starts, starts[1:] + [len(names)])], devices)

    def group(self, layers: Sequence[Layer]) -> List[List[Layer]]:
        """The layers of each stage. All must be assigned, in their own order, since a later one may replace a value."""
        names = [layer.name for layer in layers]
        assigned = [name for stage in self.stages for name in stage]
        groups = [[layers[_position(name, names)] for name in stage] for stage in self.stages]
        missing = [name for name in names if name not in assigned]
        if missing:
            raise UserError(f"No stage has been given these layers: {', '.join(missing)}.")
        for expected, found in zip(names, assigned):
            if expected != found:
                raise UserError(f"The assignment puts {found!r} before {expected!r}, but the model has it after.")
        return groups


def _position(name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise UserError(f"No layer is called {name!r}.{suggest(name, names)} The layers are: {', '.join(names)}.")
    return names.index(name)


def _checked_devices(devices: Optional[Sequence[int]], stage_count: int) -> Tuple[int, ...]:
    if devices is None:
        return tuple(range(stage_count))
    if len(devices) != stage_count:
        raise UserError(f"The device mapping has {len(devices)} entries, but there are {stage_count} stages.")
    if not all(isinstance(device, numbers.Integral) and device >= 0 for device in devices):
        raise UserError(f"The device mapping must hold whole numbers from 0 up, not {list(devices)}.")
    return tuple(int(device) for device in devices)
