"""Each worker's part of this machine's cores and GPUs."""

import os
import re
from pathlib import Path
from typing import List, Optional, Sequence, TypeVar

Item = TypeVar("Item")


def share(items: Sequence[Item], index: int, workers: int) -> Optional[List[Item]]:
    """A consecutive part of `items` for one worker alone; None if there are too few."""
    if len(items) < workers:
        return None
    return list(items[index * len(items) // workers : (index + 1) * len(items) // workers])


def cores() -> List[int]:
    """The cores that this process may use, with the threads of each physical core side by side."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    return sorted(allowed, key=lambda core: (_first_sibling(core), core))


def gpus() -> List[str]:
    """The visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]


def _first_sibling(core: int) -> int:
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(re.split("[,-]", siblings)[0])
    except (OSError, ValueError):
        return core
