"""A lock in a store, which has neither `flock` nor a way to make a file only if it is absent.

Each run writes a claim of its own, and only then looks for others, so of two runs at least one sees the other. A live
run keeps rewriting its claim. One that stays the same was left by a killed run, and is removed. No clocks are compared.
"""

import contextlib
import errno
import itertools
import logging
import threading
import time
import uuid
from typing import Iterator, Optional, Set

from pipestages.base.filesystem.paths import AnyPath

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0

_claims: Set[AnyPath] = set()  # this process's
_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def leased(lock: AnyPath) -> Iterator[None]:
    """Holds `lock` for the block. Raises BlockingIOError, as `flock` does, if a live run has it."""
    claim, released = lock.with_name(f"{lock.name}-{uuid.uuid4().hex}"), threading.Event()
    claim.write_bytes(b"0")
    renewal = threading.Thread(target=_renew, args=(claim, released), daemon=True)
    renewal.start()
    try:
        _outlast_others(lock, claim)
        _claims.add(claim)
        try:
            yield
        finally:
            _claims.remove(claim)
    finally:
        released.set()
        renewal.join()
        with contextlib.suppress(OSError):
            claim.unlink()


def confirm_lease(folder: AnyPath) -> None:
    """Before a change to stored weights: fails if this process stood still for so long that it lost the folder."""
    if any(claim.parent == folder and not claim.exists() for claim in list(_claims)):
        raise OSError(errno.EBUSY, "another run has taken the folder over")


def _renew(claim: AnyPath, released: threading.Event) -> None:
    for count in itertools.count(1):
        if released.wait(RENEWAL_SECONDS):
            return
        with contextlib.suppress(OSError):  # the next attempt may succeed
            if not claim.exists():
                return
            claim.write_bytes(str(count).encode())


def _outlast_others(lock: AnyPath, claim: AnyPath) -> None:
    others = {other: _content(other) for other in lock.parent.glob(f"{lock.name}-*") if other != claim}
    if others:
        _logger.info(
            "%s is locked. Waiting up to %g seconds to see if that run is alive.", claim.parent, EXPIRY_SECONDS
        )
    deadline = time.monotonic() + EXPIRY_SECONDS
    while others and time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 5)
        now = {other: _content(other) for other in others}
        if any(content not in (None, others[other]) for other, content in now.items()):
            raise BlockingIOError
        others = {other: content for other, content in now.items() if content is not None}
    for other in others:
        with contextlib.suppress(FileNotFoundError):
            other.unlink()


def _content(claim: AnyPath) -> Optional[bytes]:
    try:
        return claim.read_bytes()
    except FileNotFoundError:
        return None
