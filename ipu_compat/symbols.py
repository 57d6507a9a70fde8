"""The one list of the vendor's names. The importer builds its modules from it, and docs/migration.md its table.

    nn_ops = Namespace("ipu.ops.nn_ops")

    @nn_ops.supported("x * sigmoid(x).")
    def swish(x, name=None): ...

A module's name is its import path, with `ipu` short for `tensorflow.python.ipu`.
"""

import enum
import importlib
import pkgutil
from typing import Any, Callable, Dict, List, NamedTuple, NoReturn, Sequence, Tuple, TypeVar

from pipestages.core.backends import VENDOR_PACKAGE

_Value = TypeVar("_Value")


class Support(enum.Enum):
    SUPPORTED = "supported"  # the vendor's maths
    WITHOUT_EFFECT = "without effect"  # accepted, with no numerical effect
    REFUSED = "refused"  # imports, and raises NotSupported when it is used


class NotSupported(NotImplementedError):
    """Something of Graphcore's that has no meaning, or no replacement, on stock TensorFlow."""


class Symbol(NamedTuple):
    """One of the vendor's names. `modules` are the import paths that hold it, first the one that defines it."""

    modules: Tuple[str, ...]
    name: str
    support: Support
    value: Any
    note: str


_symbols: List[Symbol] = []
_aliases: Dict[str, str] = {}


class Namespace:
    """One of the vendor's modules.

    Args:
        module: its name. One directly under `ipu.ops` or `ipu.optimizers` is found under `ipu` too.
        exported_by: other modules that hold each of its symbols as well.
        aliases: other names of the whole module, with all that is below it.
    """

    def __init__(self, module: str, exported_by: Sequence[str] = (), aliases: Sequence[str] = ()) -> None:
        self._modules = tuple(map(_import_path, [module, *exported_by]))
        _aliases.update((_import_path(alias), self._modules[0]) for alias in aliases)
        for parent, _, last in (name.rpartition(".") for name in [module, *exported_by]):
            if parent in ("ipu.ops", "ipu.optimizers"):
                _aliases[_import_path(f"ipu.{last}")] = _import_path(f"{parent}.{last}")

    def add(self, name: str, support: Support, value: Any, note: str = "") -> None:
        """Declare a name. `note` is Markdown for the table: what differs from the vendor's, or what to use instead."""
        _symbols.append(Symbol(self._modules, name, support, value, note))

    def supported(self, note: str = "") -> Callable[[_Value], _Value]:
        """Declare a function or a class under its own name."""
        return self._declaring(Support.SUPPORTED, note)

    def without_effect(self, note: str = "") -> Callable[[_Value], _Value]:
        return self._declaring(Support.WITHOUT_EFFECT, note)

    def refused(self, name: str, reason: str, base: type = object) -> None:
        """Declare a function, or under a capitalised name a real class, that raises NotSupported when it is called."""
        message = f"{self._modules[0]}.{name} is not supported on stock TensorFlow. {reason}"
        self.add(name, Support.REFUSED, refusing(name, message, base), reason)

    def _declaring(self, support: Support, note: str) -> Callable[[_Value], _Value]:
        def declare(value: Any) -> Any:
            self.add(value.__name__, support, value, note)
            return value

        return declare


def refusing(name: str, message: str, base: type = object) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotSupported(message)

    refuse.__name__ = name
    return type(name, (base,), {"__init__": refuse}) if name[0].isupper() else refuse


def declared() -> Tuple[List[Symbol], Dict[str, str]]:
    """Every symbol, and for each other name of a module the one that it stands for."""
    package = importlib.import_module("ipu_compat.vendor")
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
    importlib.import_module("ipu_compat.tf2.names")
    return list(_symbols), dict(_aliases)


def _import_path(module: str) -> str:
    first, dot, rest = module.partition(".")
    return VENDOR_PACKAGE + dot + rest if first == "ipu" else module
