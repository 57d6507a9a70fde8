"""Which layers form each stage, and which device each stage is on."""

import bisect
import itertools
import numbers
from dataclasses import dataclass
from typing import Iterable, List, Optional, Sequence, Tuple

from pipestages.base.layers_per_device import layer_devices
from pipestages.compose.layers import Layer, as_names, refuse_repeats
from pipestages.errors import UserError, suggest


@dataclass(frozen=True, init=False)
class Assignment:
    """The cuts of a model: which layers form each stage, and which logical device each stage is on.

    Args:
        stages: the names of each stage's layers.
        devices: the device of each stage; None gives each its own.
    """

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
        """One stage that has all the layers.

        Args:
            layers: the model's layers, in order.
        """
        return cls([[layer.name for layer in layers]])

    @classmethod
    def one_per_stage(cls, layers: Sequence[Layer], devices: Optional[Sequence[int]] = None) -> "Assignment":
        """A stage for each layer.

        Args:
            layers: the model's layers, in order.
            devices: the device of each stage; None gives each its own.
        """
        return cls([[layer.name] for layer in layers], devices)

    @classmethod
    def split_before(
        cls, layers: Sequence[Layer], splits: Sequence[str], devices: Optional[Sequence[int]] = None
    ) -> "Assignment":
        """Stages that start at the named layers.

        Args:
            layers: the model's layers, in order.
            splits: the first layer of each stage after the first.
            devices: the device of each stage; None gives each its own.
        """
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

    @classmethod
    def by_device(cls, devices: Iterable[Tuple[str, int]]) -> "Assignment":
        """Stages from the device of each layer. Neighbours on one device form one stage.

        Args:
            devices: each layer's name and device, in the model's order.
        """
        runs = [(device, [name for name, _ in run]) for device, run in itertools.groupby(devices, lambda pair: pair[1])]
        return cls([names for _, names in runs], [device for device, _ in runs])

    @classmethod
    def per_device(
        cls,
        layers: Sequence[Layer],
        blocks: Sequence[str],
        layers_per_ipu: Sequence[int],
        ipus_per_replica: Optional[int] = None,
    ) -> "Assignment":
        """Stages with a given number of the model's repeated blocks on each device.

        Layers before the blocks go to the first device, those after to the last, and one between with its predecessor.

        Args:
            layers: the model's layers, in order.
            blocks: the names of the layers that are counted.
            layers_per_ipu: how many blocks each device gets. Those with -1 divide the rest evenly, and `[-1]` alone
                stands for all devices.
            ipus_per_replica: the number of devices; None takes the length of `layers_per_ipu`.
        """
        names = [layer.name for layer in layers]
        refuse_repeats(as_names(blocks), "the blocks")
        places = sorted(_position(block, names) for block in as_names(blocks))
        if not places:
            raise UserError("layers_per_ipu needs at least one block to place.")
        devices, starts = layer_devices(layers_per_ipu, len(places), ipus_per_replica), [*places, places[-1] + 1]
        return cls.by_device((name, devices[bisect.bisect(starts, index)]) for index, name in enumerate(names))

    def __str__(self) -> str:
        rows = enumerate(zip(self.devices, self.stages))
        lines = [f"{stage:<5}  {device:<6}  {', '.join(names)}" for stage, (device, names) in rows]
        return "\n".join(["stage  device  layers", *lines])

    def group(self, layers: Sequence[Layer]) -> List[List[Layer]]:
        """The layers of each stage.

        Args:
            layers: the model's layers. All must be assigned, in their own order, since a later one may replace a value.
        """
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
