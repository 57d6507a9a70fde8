"""Switching the stand-ins on and off."""

import contextlib
from typing import Iterator

from ipu_compat import importer, limits, symbols
from ipu_compat.patches import Patches

_patches = Patches()


def install(hardware_limits: bool = True) -> None:
    uninstall()
    _patches.set(limits, "enforced", hardware_limits)
    importer.publish(*symbols.declared(), _patches)


def uninstall() -> None:
    _patches.undo()


@contextlib.contextmanager
def installed(hardware_limits: bool = True) -> Iterator[None]:
    install(hardware_limits)
    try:
        yield
    finally:
        uninstall()
