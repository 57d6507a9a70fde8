"""Installs and uninstalls the vendor's names. TensorFlow is imported late, since it reads settings as it loads."""

import contextlib
import importlib
from typing import Iterator, Optional

from ipu_compat import importer, limits, symbols, tf1
from ipu_compat.patches import Patches
from pipestages.base.notices import report_once
from pipestages.core.backends import VENDOR_PACKAGE

_patches: Optional[Patches] = None


def install(hardware_limits: Optional[bool] = None, ipus: Optional[int] = None) -> bool:
    """Make `tensorflow.python.ipu` importable, and on TensorFlow 2 make `tensorflow` act as TensorFlow 1.

    Call it before the program's own imports. A second call changes only the options that it gives. On Graphcore's
    build of TensorFlow it changes nothing and returns False.

    Args:
        hardware_limits: whether to refuse what only an IPU would, such as a count that the schedule does not divide.
            None keeps the present setting, which at first is True.
        ipus: how many IPUs the program is going to configure, if it does so only after building its graph. None
            keeps the present number; at first there is none, and the program's configuration decides.
    """
    global _patches
    if ipus is not None and (isinstance(ipus, bool) or not isinstance(ipus, int) or ipus < 1):
        raise ValueError(f"ipus must be a whole number, 1 or more, not {ipus!r}.")
    _patches = _patches or _patched()
    if _patches is not None:
        _set_options(_patches, hardware_limits, ipus)
    elif hardware_limits is False or ipus is not None:
        report_once("This is Graphcore's TensorFlow, so the options of ipu_compat have no effect.")
    return _patches is not None


def uninstall() -> None:
    """Undo `install`, and forget the IPU configuration."""
    global _patches
    if _patches is not None:
        _patches.undo()
    _patches = None


@contextlib.contextmanager
def installed(hardware_limits: Optional[bool] = None, ipus: Optional[int] = None) -> Iterator[None]:
    """A context manager that calls `install`, and afterwards leaves things as it found them.

    Args:
        hardware_limits: as for `install`.
        ipus: as for `install`.
    """
    with contextlib.ExitStack() as restore:
        if _patches is None:
            restore.callback(uninstall)
            install(hardware_limits, ipus)
        else:
            options = Patches()
            restore.callback(options.undo)
            _set_options(options, hardware_limits, ipus)
        yield


def _patched() -> Optional[Patches]:
    patches = Patches()
    with contextlib.ExitStack() as unless_done:
        unless_done.callback(patches.undo)
        tf1.prepare(patches)
        importlib.import_module("tensorflow")
        if importer.exists(VENDOR_PACKAGE):
            return None
        from ipu_compat.emulation import devices, sessions, system
        from ipu_compat.vendor.loops.compiler import take_over_xla_compile

        importer.publish(*symbols.declared(), patches)
        devices.accept_ipu_names(patches)
        sessions.watch_sessions(patches)
        take_over_xla_compile(patches)
        patches.set(system, "applied", None)
        tf1.apply(patches)
        unless_done.pop_all()
    return patches


def _set_options(patches: Patches, hardware_limits: Optional[bool], ipus: Optional[int]) -> None:
    from ipu_compat.emulation import system

    if hardware_limits is not None:
        patches.set(limits, "enforced", hardware_limits)
    if ipus is not None:
        patches.set(system, "announced_ipus", ipus)
