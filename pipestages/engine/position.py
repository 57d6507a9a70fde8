"""Which micro-batch of which replica a segment is working on."""

from dataclasses import dataclass
from typing import Any

from pipestages.engine.placement import Placement


@dataclass(frozen=True)
class Position:
    """Each number is an int or an int32 tensor. `turn` counts a copy's runs of the segment in this step."""

    copy: int
    turn: Any
    micro_batch: Any
    lane: Any
    replica: Any

    @staticmethod
    def of(placement: Placement, copy: int, turn: Any) -> "Position":
        if placement.fold == 1:
            return Position(copy, turn, turn, 0, copy)
        lane = turn % placement.fold
        return Position(copy, turn, turn // placement.fold, lane, lane * placement.copies + copy)
