"""The cache of compiled code, which XLA keeps on disk for later processes."""

import contextlib
import os
from pathlib import Path

from google.protobuf import empty_pb2, message

from pipestages.base import machine
from pipestages.tfcompat import VERSION, tf

_FLAGS, _FLAG = "TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory"
_LARGEST = 1 << 30  # bytes
_CHECKED = "checked"  # a file whose time is that of the last check


def use_code_cache() -> None:
    """TensorFlow reads its flags once, when it first looks at the devices. After that, this has no effect."""
    root, flags = machine.cache_folder(), os.environ.get(_FLAGS, "")
    # The cache of 2.15 fails every run that reads CPU code from it. Flags may also be the name of a file.
    can_add = VERSION >= (2, 22) and _FLAG not in flags and flags.strip()[:2] in ("", "--")
    if root is None or not can_add or "'" in str(root):
        return
    folder = root.resolve() / "compiled" / machine.digest(machine.processor(), machine.gpus(), tf.__version__)
    with contextlib.suppress(OSError):  # then there is no cache, whereas XLA would fail the run
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tidy(folder)
        os.environ[_FLAGS] = f"{flags} {_FLAG}='{folder}'".strip()


def tidy(folder: Path) -> None:
    """Delete the oldest files beyond the limit, and new ones that are damaged, at which XLA would stop."""
    stamp, total = folder / _CHECKED, 0
    checked = stamp.stat().st_mtime if stamp.exists() else 0.0
    stamp.touch()
    for path in sorted(folder.glob("*.pb"), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > _LARGEST or (path.stat().st_mtime >= checked and not _is_whole(path.read_bytes())):
            path.unlink()


def _is_whole(content: bytes) -> bool:
    try:
        empty_pb2.Empty.FromString(content)
    except message.DecodeError:
        return False
    return bool(content)
