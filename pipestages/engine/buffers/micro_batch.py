"""Which micro-batch of which replica a segment is working on."""

from dataclasses import dataclass
from typing import Any

from pipestages.engine.devices.placement import Placement


@dataclass(frozen=True)
class MicroBatch:
    """Each number is an int or an int32 tensor. `turn` counts a copy's runs of the segment in this step."""

    copy: int
    turn: Any
    micro_batch: Any
    local_rank: Any
    replica: Any

    @staticmethod
    def of(placement: Placement, copy: int, turn: Any) -> "MicroBatch":
        if placement.fold == 1:
            return MicroBatch(copy, turn, turn, 0, copy)
        local_rank = turn % placement.fold
        return MicroBatch(copy, turn, turn // placement.fold, local_rank, local_rank * placement.copies + copy)
