"""The shapes of the ResNets (He et al., arXiv 1512.03385) as plain data. Imports no TensorFlow."""

from dataclasses import dataclass
from typing import Dict, List, NamedTuple, Tuple

from pipestages.errors import UserError

EXPANSION = 4  # A bottleneck unit's output is this many times its width.


class Depth(NamedTuple):
    bottleneck: bool
    units: Tuple[int, ...]


DEPTHS: Dict[str, Dict[int, Depth]] = {
    "cifar": {
        **{6 * n + 2: Depth(False, (n, n, n)) for n in (1, 2, 3, 5, 7, 18)},
        **{9 * n + 2: Depth(True, (n, n, n)) for n in (1, 3, 4, 5, 6, 7)},
    },
    "imagenet": {
        10: Depth(False, (1, 1, 1, 1)),
        18: Depth(False, (2, 2, 2, 2)),
        34: Depth(False, (3, 4, 6, 3)),
        14: Depth(True, (1, 1, 1, 1)),
        26: Depth(True, (2, 2, 2, 2)),
        50: Depth(True, (3, 4, 6, 3)),
        101: Depth(True, (3, 4, 23, 3)),
        152: Depth(True, (3, 8, 36, 3)),
    },
}


@dataclass(frozen=True)
class Unit:
    """One residual unit. Its name says "stage" for a run of units of one width, which is no pipeline stage."""

    name: str
    width: int
    stride: int
    bottleneck: bool
    projection: bool

    @property
    def channels(self) -> int:
        return self.width * EXPANSION if self.bottleneck else self.width


@dataclass(frozen=True)
class Architecture:
    """A ResNet of the family "cifar" or "imagenet".

    The variant "graphcore" pads as TensorFlow's SAME does and gives the first ImageNet unit of every width a
    projection. "torchvision" pads both sides alike and projects only where the shape changes, as weights from
    torchvision and Hugging Face expect.

    Where the shape changes, the CIFAR family's basic units pad their shortcut with zeros. Its bottleneck units do so
    only with `pads_bottlenecks`.
    """

    family: str
    depth: int
    classes: int
    variant: str = "graphcore"
    pads_bottlenecks: bool = False

    def __post_init__(self) -> None:
        if self.depth not in DEPTHS[self.family]:
            depths = ", ".join(str(depth) for depth in sorted(DEPTHS[self.family]))
            raise UserError(f"model_size is {self.depth}, but the {self.family} ResNets have the depths {depths}.")

    @property
    def stem_width(self) -> int:
        return 16 if self.family == "cifar" else 64

    @property
    def has_cifar_bottlenecks(self) -> bool:
        return self.family == "cifar" and DEPTHS[self.family][self.depth].bottleneck

    def units(self) -> List[Unit]:
        bottleneck, counts = DEPTHS[self.family][self.depth]
        may_project = self.family == "imagenet" or (bottleneck and not self.pads_bottlenecks)
        units = []
        for level, count in enumerate(counts):
            width = self.stem_width * 2**level
            reshapes = level > 0 or bottleneck
            projects = may_project and (reshapes or self.variant == "graphcore")
            for index in range(count):
                first = index == 0
                name = f"stage{level + 1}/unit{index + 1}"
                units.append(Unit(name, width, 2 if first and level > 0 else 1, bottleneck, first and projects))
        return units
