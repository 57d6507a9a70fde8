"""`MicroBatch`: the numbers that identify a micro-batch and its replica inside a device's loop."""

from dataclasses import dataclass

from pipestages.engine.devices.placement import Placement
from pipestages.graph.types import Integer


@dataclass(frozen=True)
class MicroBatch:
    """Each number is an int or an int32 tensor. `turn` counts a copy's runs of the segment in this step."""

    copy: int
    turn: Integer
    micro_batch: Integer
    local_rank: Integer
    replica: Integer

    @staticmethod
    def of(placement: Placement, copy: int, turn: Integer) -> "MicroBatch":
        if placement.fold == 1:
            return MicroBatch(copy, turn, turn, 0, copy)
        local_rank = turn % placement.fold
        return MicroBatch(copy, turn, turn // placement.fold, local_rank, local_rank * placement.copies + copy)
