"""Which TensorFlow device runs each logical device of each replica."""

from dataclasses import dataclass
from typing import List, Optional, Sequence, Tuple

from pipestages.spec import PipelineSpec
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Placement:
    """`copies` copies of the pipeline run side by side, and `fold` replicas take turns in each.

    Replica r is lane r // copies of copy r % copies, so that dealing elements to the copies in turn gives each replica
    its own. Every logical device of every copy is a loop of its own, also where several share a TensorFlow device.

    Attributes:
        names: TensorFlow devices; "" leaves the choice to the enclosing scope.
        stage_devices: the logical device of each stage.
    """

    names: Tuple[str, ...]
    stage_devices: Tuple[int, ...]
    copies: int
    fold: int

    @property
    def replicas(self) -> int:
        return self.copies * self.fold

    @property
    def loops(self) -> int:
        return self.copies * len(set(self.stage_devices))

    def name(self, stage: int, copy: int = 0) -> str:
        width = max(self.stage_devices) + 1
        return self.names[(copy * width + self.stage_devices[stage]) % len(self.names)]


def place(spec: PipelineSpec) -> Placement:
    names = tuple(_canonical(name) for name in spec.devices or _machine_devices())
    mapping = tuple(spec.flat_device_mapping)
    room = max(len(names) // (max(mapping) + 1), 1)
    copies = max(count for count in range(1, room + 1) if spec.replicas % count == 0)
    return Placement(names, mapping, copies, spec.replicas // copies)


def _machine_devices() -> Sequence[str]:
    gpus: Optional[List[object]] = tf.config.experimental.get_visible_devices("GPU")
    return [f"/device:GPU:{index}" for index in range(len(gpus))] if gpus else [""]


def _canonical(name: str) -> str:
    try:
        return tf.DeviceSpec.from_string(name).to_string()
    except ValueError:
        raise ValueError(f"devices holds {name!r}, which is not a TensorFlow device name such as '/CPU:0'.") from None
