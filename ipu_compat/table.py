"""The table of symbols in docs/migration.md. `python -m ipu_compat.table` prints it."""

import itertools
from typing import Tuple

from ipu_compat.check.catalogue import short
from ipu_compat.symbols import Support, Symbol, declared


def symbol_table() -> str:
    """Symbols of one module share a row if the same is true of them."""
    rows = ["| Module | Names | Here | Note |", "|---|---|---|---|"]
    for (_, module, _, note), group in itertools.groupby(sorted(declared()[0], key=_row), _row):
        symbols = list(group)
        names = ", ".join(sorted(f"`{symbol.name}`" for symbol in symbols))
        rows.append(f"| `{module}` | {names} | {symbols[0].support.value} | {note} |")
    return "\n".join(rows) + "\n"


def _row(symbol: Symbol) -> Tuple[bool, str, int, str]:
    module = short(symbol.modules[0])
    return not module.startswith("ipu"), module, list(Support).index(symbol.support), symbol.note


if __name__ == "__main__":
    print(symbol_table(), end="")
