"""`Placement`: the TensorFlow device that runs each logical device of each replica."""

from dataclasses import dataclass
from typing import List, Sequence, Tuple

from pipestages import cluster, tfcompat
from pipestages.core.spec import PipelineSpec
from pipestages.graph.device_names import worker_of
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class Placement:
    """`copies` copies of the pipeline run side by side, and `fold` replicas take turns in each.

    Replica r has the local rank r // copies in copy r % copies, so that dealing elements to the copies in turn gives
    each replica its own. Every logical device of every copy is a loop of its own, also where several share a
    TensorFlow device.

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

    @property
    def used(self) -> List[str]:
        stages = range(len(self.stage_devices))
        return list(dict.fromkeys(self.name(stage, copy) for copy in range(self.copies) for stage in stages))

    @property
    def is_spread(self) -> bool:
        """Whether the pipeline has tensors to send from one TensorFlow device to another."""
        return len(self.used) > 1 or self.is_remote

    @property
    def is_remote(self) -> bool:
        return any(map(worker_of, self.used))

    def name(self, stage: int, copy: int = 0) -> str:
        """Where there are too few TensorFlow devices, neighbours share one, so that few boundaries cross."""
        width = max(self.stage_devices) + 1
        wanted = self.copies * width
        return self.names[(copy * width + self.stage_devices[stage]) * min(len(self.names), wanted) // wanted]

    def of_stage(self, stage: int) -> List[str]:
        """The stage's device in each copy."""
        return [self.name(stage, copy) for copy in range(self.copies)]


def place(spec: PipelineSpec) -> Placement:
    names = tuple(_canonical(name) for name in spec.devices or _available_devices())
    mapping = tuple(spec.flat_device_mapping)
    room = max(len(names) // (max(mapping) + 1), 1)
    copies = max(count for count in range(1, room + 1) if spec.replicas % count == 0)
    return Placement(names, mapping, copies, spec.replicas // copies)


def _available_devices() -> Sequence[str]:
    joined = cluster.current()
    if joined:
        return [device for worker in joined.workers for device in worker.devices]
    return [f"/device:GPU:{index}" for index in range(tfcompat.visible_gpus())] or [""]


def _canonical(name: str) -> str:
    try:
        return tf.DeviceSpec.from_string(name).to_string()
    except ValueError:
        raise ValueError(f"devices holds {name!r}, which is not a TensorFlow device name such as '/CPU:0'.") from None
