"""The one IPU configuration of the process."""

from typing import Any, NamedTuple, Optional

from pipestages.graphcore.config import Summary, summarise


class Announced(NamedTuple):
    """What a program that builds first is going to configure. It counts until the program has."""

    ipus: Optional[int] = None
    allow_recompute: bool = False
    batch_norm_replicas: int = 1


applied: Any = None  # a copy of the IPUConfig in force
announced = Announced()  # `install` sets it


def summary() -> Summary:
    return Summary((), announced.allow_recompute) if applied is None else summarise(applied)


def ipu_count(ordinal: int) -> Optional[int]:
    """How many IPUs a TensorFlow device has, or None if nobody has said. Hardware ids do not tell."""
    selected = summary().count(ordinal) if summary().counts else None
    return announced.ipus if selected is None else selected


def batch_norm_replicas() -> int:
    """How many replicas pool the statistics of a fused batch norm."""
    if applied is None:
        return announced.batch_norm_replicas
    return max(applied.norms.experimental.distributed_batch_norm_replica_group_size, 1)
