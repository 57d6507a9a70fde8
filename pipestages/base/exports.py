"""Public names that load on first use, so that importing a package need not load TensorFlow."""

import importlib
import sys
import types
from typing import Any, List, Mapping


def export_lazily(package: str, modules: Mapping[str, str]) -> List[str]:
    """Give `package` the names that `modules` lists, with spaces between them, for each module. Returns them all."""
    sources = {name: module for module, names in modules.items() for name in names.split()}

    class LazyModule(types.ModuleType):  # Python 3.6 has no module-level __getattr__
        def __getattr__(self, name: str) -> Any:
            if name not in sources:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            return getattr(importlib.import_module(sources[name]), name)

        def __dir__(self) -> List[str]:
            return sorted({*vars(self), *sources})

    sys.modules[package].__class__ = LazyModule
    return sorted(sources)
