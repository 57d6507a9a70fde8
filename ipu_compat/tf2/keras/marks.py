"""`PipelineStage`, and the mark that it leaves on each layer that is made, or called, in it."""

import itertools
import threading
from typing import Any, List, NamedTuple, Optional

from pipestages.base.values import whole_number

_MARK = "_ipu_mark"
_numbers = itertools.count()


class _Stages(threading.local):
    def __init__(self) -> None:
        self.open: List[int] = []
        self.entered = 0


stages = _Stages()


class PipelineStage:
    """A context that assigns to `stage` the Keras layers that are called in it, or else made in it."""

    def __init__(self, stage: int) -> None:
        self._stage = whole_number("stage", stage, 0)

    def __enter__(self) -> "PipelineStage":
        stages.open.append(self._stage)
        stages.entered += 1
        return self

    def __exit__(self, *exception: Any) -> None:
        stages.open.pop()


class Mark(NamedTuple):
    stage: Optional[int] = None
    number: int = -1  # rises in the order of making


def mark(layer_or_node: Any) -> None:
    vars(layer_or_node).setdefault(_MARK, Mark(stages.open[-1] if stages.open else None, next(_numbers)))


def mark_of(layer_or_node: Any) -> Mark:
    return getattr(layer_or_node, _MARK, Mark())
