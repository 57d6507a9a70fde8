"""Answers a script's imports of TensorFlow and Keras with what they held in Graphcore's releases, 2.4 to 2.6."""

import builtins
import contextlib
import functools
import importlib
import re
import sys
import types
from typing import Any, Dict, Iterator, List, Sequence

from ipu_compat.patches import Patches
from ipu_compat.tf1.imports import is_script
from ipu_compat.tf1.view import View
from ipu_compat.tf2.keras import PACKAGE, keras

_KERAS = re.compile(r"(tensorflow\.(python\.|compat\.v2\.)?)?keras(\.|$)")
_VIEWED = ("tensorflow", "tensorflow.python", "tensorflow.compat", "tensorflow.compat.v2")
# For a module of that time, today's that have its contents.
_HOMES = {
    "keras": ["", ".src"],
    "keras.optimizers": [".optimizers.legacy", ".optimizers", ".src.optimizers"],
    "keras.optimizer_v2": [".src.optimizers.legacy", ".src.optimizers.schedules"],
}


class _KerasModule(types.ModuleType):
    """Public and inner names used to share their modules. Keras has since moved the inner ones to `src`."""

    def __init__(self, name: str, homes: Sequence[types.ModuleType] = ()) -> None:
        super().__init__(name)
        self._homes = [importlib.import_module(PACKAGE + home) for home in _HOMES.get(name, ())] or homes

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [entry for entry in dir(self) if not entry.startswith("_")]
        path = f"{self.__name__}.{name}"
        found = [] if path in _HOMES else list(_entries(self._homes, name))
        if not (found or path in _HOMES):
            return getattr(self._homes[0], name)  # which raises
        if len(found) == 1 or (found and not isinstance(found[0], types.ModuleType)):
            return found[0]
        vars(self)[name] = _KerasModule(path, [one for one in found if isinstance(one, types.ModuleType)])
        return vars(self)[name]

    def __dir__(self) -> List[str]:
        return sorted({name for home in self._homes for name in dir(home)})


def _entries(modules: Sequence[types.ModuleType], name: str) -> Iterator[Any]:
    for module in modules:
        if hasattr(module, name):
            yield getattr(module, name)
        elif hasattr(module, "__path__") and not name.startswith("__"):
            with contextlib.suppress(ModuleNotFoundError):
                yield importlib.import_module(f"{module.__name__}.{name}")


def redirect(patches: Patches) -> None:
    plain_import, tops = builtins.__import__, _views()

    def import_for_scripts(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> Any:
        first, *rest = name.split(".")
        if level or first not in tops or not is_script(globals):
            return plain_import(name, globals, locals, fromlist, level)
        if not (_KERAS.match(name) or name in _VIEWED):
            module = plain_import(name, globals, locals, fromlist, level)
            return module if fromlist else tops[first]
        if name == "tensorflow.python":  # most of its modules are loaded on demand
            plain_import(name, globals, locals, [entry for entry in fromlist or () if entry != "keras"])
        try:
            module = functools.reduce(getattr, rest, tops[first])
        except AttributeError as error:
            raise ModuleNotFoundError(f"No module named {name!r}: {error}") from None
        return module if fromlist else tops[first]

    patches.set(builtins, "__import__", import_for_scripts)


def _views() -> Dict[str, types.ModuleType]:
    real, old_keras = sys.modules["tensorflow"], _KerasModule("keras")
    precision = keras.mixed_precision
    experimental = View("keras.mixed_precision.experimental", precision, set_policy=precision.set_global_policy)
    vars(old_keras.mixed_precision).update(experimental=experimental)
    inner = {name: importlib.import_module(f"tensorflow.{name}") for name in ("python", "core", "compiler")}
    inner["python"] = View("tensorflow.python", inner["python"], keras=old_keras)
    top = View("tensorflow", real, function=_without_xla(real.function), keras=old_keras, **inner)
    vars(top).update({name: getattr(old_keras, name) for name in ("initializers", "losses", "metrics", "optimizers")})
    vars(top).update(compat=View("tensorflow.compat", real.compat, v2=top))
    return {"tensorflow": top, "keras": old_keras}


def _without_xla(stock: Any) -> Any:
    """An IPU runs only compiled functions, feeds and all. The host's XLA cannot compile a feed."""

    @functools.wraps(stock)
    def function(*args: Any, jit_compile: Any = None, experimental_compile: Any = None, **kwargs: Any) -> Any:
        return stock(*args, **kwargs)

    return function
