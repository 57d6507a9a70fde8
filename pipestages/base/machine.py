"""What this machine has, and where pipestages keeps what it has learnt about it."""

import hashlib
import os
import platform
from pathlib import Path
from typing import List, Optional

import platformdirs
import psutil

CACHE_VARIABLE = "PIPESTAGES_CACHE"


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int:
    """The bytes of memory that this process may use, which a container may limit."""
    limit = _system_file("/sys/fs/cgroup/memory.max").strip()
    return min(psutil.virtual_memory().total, int(limit)) if limit.isdigit() else psutil.virtual_memory().total


def processor() -> str:
    """A name that differs between processors whose kernels or machine code may differ."""
    first = _system_file("/proc/cpuinfo").partition("\n\n")[0].splitlines()
    traits = [line for line in first if line.startswith(("model", "cpu family", "flags", "Features", "CPU part"))]
    return digest(traits or platform.processor(), platform.machine())


def gpus() -> List[str]:
    """The models of this machine's NVIDIA GPUs, found without starting their driver."""
    files = Path("/proc/driver/nvidia/gpus").glob("*/information")
    return sorted(_system_file(str(path)).partition("\n")[0] for path in files)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def cache_folder() -> Optional[Path]:
    """None if the user has switched the cache off."""
    chosen = os.environ.get(CACHE_VARIABLE, "").strip()
    if chosen.lower() == "off":
        return None
    return Path(chosen or platformdirs.user_cache_dir("pipestages")).expanduser()


def _system_file(path: str) -> str:
    return Path(path).read_text() if os.path.isfile(path) else ""
