"""Keeps a second run away from what one is writing, on any file system."""

import contextlib
import os
from pathlib import Path
from typing import Iterator

from pipestages.base.filesystem.lease import leased
from pipestages.base.filesystem.paths import AnyPath
from pipestages.errors import UserError


@contextlib.contextmanager
def exclusive(lock: AnyPath, what: object, setting: str, stays: bool = False) -> Iterator[None]:
    """Holds `lock` until the block or the process ends, and makes its folder.

    Args:
        what: the file or folder that the lock stands for, which `setting` named.
        stays: whether to leave a file of the lock's name behind.
    """
    with contextlib.ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(lock, Path) and os.name == "posix":
                stack.enter_context(_flocked(lock, stays))
            else:
                stack.enter_context(leased(lock))
                if stays:
                    lock.write_bytes(b"")
        except BlockingIOError:
            raise UserError(f"Another run is writing to {what}. Wait for it, or choose another {setting}.") from None
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UserError(f"Cannot write to the folder {lock.parent}: {reason}. Choose another {setting}.") from None
        yield


@contextlib.contextmanager
def _flocked(lock: Path, stays: bool) -> Iterator[None]:
    import fcntl

    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_at(file.fileno(), lock):  # its holder removed it just now, and a third run may have made another
            raise BlockingIOError
        try:
            yield
        finally:
            if not stays and _is_at(file.fileno(), lock):
                lock.unlink()


def _is_at(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())
