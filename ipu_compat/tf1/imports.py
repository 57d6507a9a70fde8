"""Answers a script's `import tensorflow` with the TensorFlow 1 view, and a library's with TensorFlow itself.

`sys.modules` has one entry for all importers, so the choice has to be made in the import statement.
"""

import builtins
import sys
from pathlib import PurePath
from types import ModuleType
from typing import Any, Mapping, Optional, Sequence

from ipu_compat.patches import Patches

# These have one version only. Importing them for real also loads what is not loaded yet, and names what is unknown.
_SHARED = ("python", "core", "compiler", "tools", "contrib", "estimator")


def redirect(view: ModuleType, patches: Patches) -> None:
    plain_import = builtins.__import__

    def import_for_scripts(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> Any:
        if level or name.partition(".")[0] != "tensorflow" or not is_script(globals):
            return plain_import(name, globals, locals, fromlist, level)
        module = _find(view, name.split(".")[1:]) or plain_import(name, globals, locals, fromlist, level)
        return module if fromlist else view

    patches.set(builtins, "__import__", import_for_scripts)


def _find(view: ModuleType, path: Sequence[str]) -> Optional[ModuleType]:
    if path and path[0] in _SHARED:
        return None
    found: Any = view
    for name in path:
        found = getattr(found, name, None)
    return found if isinstance(found, ModuleType) else None


def is_script(namespace: Optional[Mapping[str, Any]]) -> bool:
    """An installed package was installed for this TensorFlow, unless it is the program that is being run."""
    if not namespace:
        return False
    if {"site-packages", "dist-packages"}.isdisjoint(PurePath(namespace.get("__file__") or "").parts):
        return True
    program = getattr(sys.modules.get("__main__"), "__package__", None) or "__main__"
    return namespace.get("__name__", "").partition(".")[0] in ("__main__", program.partition(".")[0])
