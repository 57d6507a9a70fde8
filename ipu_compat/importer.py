"""Makes the declared symbols importable, under every spelling of their modules."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any, Dict, Iterator, Mapping, Sequence

from ipu_compat.patches import Patches
from ipu_compat.symbols import Symbol
from pipestages.core.backends import STAND_IN
from pipestages.errors import suggest


class _Module(types.ModuleType):
    """A package with no files. Every module is one, so that the finder hears of any name below it."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "Provided by ipu_compat.")
        self.__path__ = []
        self.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        setattr(self, STAND_IN, True)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_not_supported(self, name))


class _Finder(importlib.abc.MetaPathFinder):
    """Refuses unknown submodules by name. All the known ones are in `sys.modules` already.

    `from module import name` comes here too, after it has swallowed the module's own AttributeError.
    """

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        parent, _, name = fullname.rpartition(".")
        module = sys.modules.get(parent)
        if isinstance(module, _Module):
            raise ModuleNotFoundError(_not_supported(module, name))  # with its `name` set, that would be swallowed too


def _not_supported(module: _Module, name: str) -> str:
    known = [entry for entry in vars(module) if not entry.startswith("__")]
    return (
        f"{module.__name__}.{name} is not supported by ipu_compat.{suggest(name, known)} "
        "docs/migration.md lists the supported names."
    )


def publish(symbols: Sequence[Symbol], aliases: Mapping[str, str], patches: Patches) -> None:
    """Put a module into `sys.modules` for each path that has none, and hang it on its parent."""
    modules: Dict[str, _Module] = {}
    for path in sorted({parent for symbol in symbols for module in symbol.modules for parent in _prefixes(module)}):
        if path.rpartition(".")[0] in modules or not exists(path):
            modules[path] = _Module(path)
    for symbol in symbols:
        for path in filter(modules.__contains__, symbol.modules):
            setattr(modules[path], symbol.name, symbol.value)
    for alias, real in aliases.items():
        below = {path: module for path, module in modules.items() if real in _prefixes(path)}
        modules.update((alias + path[len(real) :], module) for path, module in below.items())
    for path, module in sorted(modules.items()):
        place(path, module, patches)
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    patches.on_undo(lambda: sys.meta_path.remove(finder))


def place(path: str, module: types.ModuleType, patches: Patches) -> None:
    parent, _, name = path.rpartition(".")
    patches.set_item(sys.modules, path, module)
    if parent:
        # In TensorFlow 1.15 the parent forwards to a module of `tensorflow_core`, which is the one that `tf` holds.
        named = importlib.import_module(parent)
        for owner in dict.fromkeys([named, sys.modules.get(named.__name__, named)]):
            patches.set(owner, name, module)


def _prefixes(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[: length + 1]) for length in range(len(parts)))


def exists(path: str) -> bool:
    return path in sys.modules or importlib.util.find_spec(path) is not None
