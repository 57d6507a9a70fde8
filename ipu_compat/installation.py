"""Installs and uninstalls the vendor's names. TensorFlow is imported late, since it reads settings as it loads."""

import contextlib
import importlib
from typing import Any, Dict, Iterator, Optional

from ipu_compat import importer, limits, symbols, tf1
from ipu_compat.patches import Patches
from pipestages.base.notices import report_once
from pipestages.core.backends import VENDOR_PACKAGE

_patches: Optional[Patches] = None
_version = 1  # of the programs that `_patches` are for


def install(
    hardware_limits: Optional[bool] = None,
    ipus: Optional[int] = None,
    *,
    allow_recompute: Optional[bool] = None,
    batch_norm_replicas: Optional[int] = None,
    tensorflow: Optional[int] = None,
) -> bool:
    """Make `tensorflow.python.ipu` importable, and make `tensorflow` act as Graphcore's version 1 or 2.

    Call it before the program's own imports. A second call changes only the options that it gives: None keeps the
    present setting. On Graphcore's build of TensorFlow it changes nothing and returns False.

    Args:
        hardware_limits: whether to refuse what only an IPU would, such as a count that the schedule does not divide.
            At first it is True.
        ipus: how many IPUs the program is going to configure, if it does so only after building its graph. At first
            there is no such number, and the program's configuration decides.
        allow_recompute: whether such a program is going to allow recomputation. At first it is False.
        batch_norm_replicas: the `distributed_batch_norm_replica_group_size` that it is going to set. At first it is 1.
        tensorflow: the version that the program was written for: 1 builds graphs, and 2 runs eagerly, with Graphcore's
            Keras. At first it is 1. It cannot change before `uninstall`.
    """
    global _patches, _version
    announced = _announced(ipus=ipus, allow_recompute=allow_recompute, batch_norm_replicas=batch_norm_replicas)
    _version = _checked_version(tensorflow)
    _patches = _patches or _patched(_version)
    if _patches is not None:
        _set_options(_patches, hardware_limits, announced)
    elif hardware_limits is False or announced:
        report_once("This is Graphcore's TensorFlow, so the options of ipu_compat have no effect.")
    return _patches is not None


def uninstall() -> None:
    """Undo `install`, and forget the IPU configuration."""
    global _patches
    if _patches is not None:
        _patches.undo()
    _patches = None


@contextlib.contextmanager
def installed(hardware_limits: Optional[bool] = None, ipus: Optional[int] = None, **others: Any) -> Iterator[None]:
    """A context manager that calls `install`, and afterwards leaves things as it found them.

    Args:
        hardware_limits: as for `install`.
        ipus: as for `install`.
        others: the keywords of `install`.
    """
    with contextlib.ExitStack() as restore:
        if _patches is None:
            restore.callback(uninstall)
            install(hardware_limits, ipus, **others)
        else:
            _checked_version(others.pop("tensorflow", None))
            options = Patches()
            restore.callback(options.undo)
            _set_options(options, hardware_limits, _announced(ipus=ipus, **others))
        yield


def _checked_version(given: Optional[int]) -> int:
    if given not in (None, 1, 2):
        raise ValueError(f"tensorflow must be 1 or 2, not {given!r}.")
    if _patches is not None and given not in (None, _version):
        raise ValueError(f"ipu_compat is installed for TensorFlow {_version}. Call uninstall() first.")
    return _version if _patches is not None else given or 1


def _patched(version: int) -> Optional[Patches]:
    patches = Patches()
    with contextlib.ExitStack() as unless_done:
        unless_done.callback(patches.undo)
        tf1.prepare(patches)
        importlib.import_module("tensorflow")
        if importer.exists(VENDOR_PACKAGE):
            return None
        from ipu_compat.emulation import accumulators, batch_norm, devices, sessions, system
        from ipu_compat.tf2 import setup
        from ipu_compat.vendor.loops.compiler import take_over_xla_compile

        declared, aliases = symbols.declared()
        chosen = setup.for_version_1(declared) if version == 1 else setup.for_version_2(declared, patches)
        importer.publish(list(chosen), aliases, patches)
        devices.accept_ipu_names(patches)
        sessions.watch_sessions(patches)
        take_over_xla_compile(patches)
        accumulators.fuse_momentum(patches)
        batch_norm.pool_batch_norm(patches)
        patches.set(system, "applied", None)
        if version == 1:
            tf1.apply(patches)
        unless_done.pop_all()
    return patches


def _announced(**given: Any) -> Dict[str, Any]:
    announced = {name: value for name, value in given.items() if value is not None}
    for name, value in announced.items():
        if name != "allow_recompute" and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
            raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return announced


def _set_options(patches: Patches, hardware_limits: Optional[bool], announced: Dict[str, Any]) -> None:
    from ipu_compat.emulation import system

    if hardware_limits is not None:
        patches.set(limits, "enforced", hardware_limits)
    patches.set(system, "announced", system.announced._replace(**announced))
