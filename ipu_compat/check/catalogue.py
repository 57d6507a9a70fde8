"""Says of a dotted name what `ipu_compat` does with it. The answers come from the declared symbols."""

import collections
import itertools
import re
from typing import DefaultDict, Dict, Mapping, NamedTuple, Optional, Sequence, Set

from ipu_compat.check.uses import Use
from ipu_compat.symbols import Support, Symbol
from ipu_compat.tf2.names import MODEL
from pipestages.core.backends import VENDOR_PACKAGE
from pipestages.errors import suggest

# A name below one of these is Graphcore's, whether or not it is declared.
_VENDORS = (
    VENDOR_PACKAGE,
    "tensorflow.compiler.plugin.poplar",
    "tensorflow.contrib.ipu",
    "keras.ipu",
    *("gcipuinfo", "gcprofile", "ipu_tensorflow_addons", "libpvti", "popart", "popdist", "popef", "poptorch", "pva"),
)
_VERSIONED = re.compile(r"^tensorflow(_core|\.compat\.v[12])(?=\.|$)")
_KERAS = re.compile(r"^(tensorflow(\.python)?\.|tf_)keras(?=\.|$)")


class Verdict(NamedTuple):
    name: str
    support: Support
    note: str


class Catalogue:
    """The declared names under each of their spellings.

    Args:
        symbols: as `symbols.declared` gives them.
        aliases: likewise.
        closed: further packages in which only the declared names exist.
    """

    def __init__(self, symbols: Sequence[Symbol], aliases: Mapping[str, str], closed: Sequence[str] = ()) -> None:
        self._closed = (*_VENDORS, *closed)
        self._symbols: Dict[str, Symbol] = {}
        self._contents: DefaultDict[str, Set[str]] = collections.defaultdict(set)
        for symbol in symbols:
            for name in (f"{module}.{symbol.name}" for module in symbol.modules):
                others = [alias + name[len(real) :] for alias, real in aliases.items() if _is_in(name, real)]
                self._add(symbol, [name, *others])

    def _add(self, symbol: Symbol, spellings: Sequence[str]) -> None:
        for name in spellings:
            self._symbols[name] = symbol
            while name:
                name, _, word = name.rpartition(".")
                self._contents[name].add(word)

    def verdict(self, use: Use) -> Optional[Verdict]:
        """None for a module, and for a name that is not Graphcore's."""
        words = _KERAS.sub("keras", _VERSIONED.sub("tensorflow", use.name)).split(".")
        for name in itertools.accumulate(words, "{}.{}".format):
            if name in self._symbols:
                return self._declared(name)
            if name not in self._contents and any(_is_in(name, package) for package in self._closed):
                return self._unknown(name) if use.is_certain else None
        # What an object is cannot be told from the text, but no other has methods with the names of a model's.
        return self._declared(f"{MODEL}.{words[-1]}")

    def _declared(self, name: str) -> Optional[Verdict]:
        symbol = self._symbols.get(name)
        return symbol and Verdict(short(f"{symbol.modules[0]}.{symbol.name}"), symbol.support, symbol.note)

    def _unknown(self, name: str) -> Optional[Verdict]:
        module, _, word = name.rpartition(".")
        hint = "" if name in self._closed else suggest(word, self._contents[module])
        is_special = word.startswith("__")  # such as any module's __file__
        return None if is_special else Verdict(short(name), Support.REFUSED, f"ipu_compat has no such name.{hint}")


def short(name: str) -> str:
    return name.replace(VENDOR_PACKAGE, "ipu")


def _is_in(name: str, package: str) -> bool:
    return (name + ".").startswith(package + ".")
