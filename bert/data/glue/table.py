"""The cells of a text table, as GLUE writes them or as a spreadsheet, R or pandas does."""

import csv
import re
from typing import Iterator, List, NamedTuple, Optional

from pipestages.errors import UserError

_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *"[^"]*(?:""[^"]*)*" *(?![^\t\n])')
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_MAX_CELL = 1 << 30  # The csv module's own limit is 131,072 characters.


class Row(NamedTuple):
    """A row that is not blank, and the line on which it begins."""

    line: int
    cells: List[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that a spreadsheet leaves at the end."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell)


def plain_rows(text: str, delimiter: str = "\t") -> Iterator[Row]:
    """GLUE's way: a line is a row, and a quotation mark is text."""
    rows = (
        Row(number, [cell.strip() for cell in line.split(delimiter)]) for number, line in enumerate(_lines(text), 1)
    )
    return (row for row in rows if any(row.cells))


def quoted_rows(text: str, delimiter: str, origin: object) -> Iterator[Row]:
    """A spreadsheet's way: a cell in quotation marks may hold delimiters, line breaks and doubled marks."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    # With tabs, `quoting` has checked the marks, and it allows spaces after a closing one.
    reader, line = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True, strict=delimiter != "\t"), 1
    try:
        for cells in reader:
            row, line = Row(line, [cell.strip() for cell in cells]), reader.line_num + 1
            if any(row.cells):
                yield row
    except csv.Error as error:
        raise UserError(f"{origin}, line {line}: {error}. Does a quoted cell lack its closing mark?") from None


def quoting(text: str) -> Optional[bool]:
    """Whether a table with tabs is quoted. None if the only sign is a pair of marks with a tab or line break between.

    It is not if any mark is outside a well-formed cell, or if the marks may just be those of a remark in quotes.
    """
    marks = cells = commas = 0
    is_doubled = is_spanning = False
    for match in _QUOTED_CELL.finditer(text) if '"' in text else ():
        cell = match.group()
        marks, cells, commas = marks + cell.count('"'), cells + 1, commas + cell.count(",")
        is_doubled |= '""' in cell
        is_spanning |= "\t" in cell or "\n" in cell
    if not cells or marks != text.count('"'):
        return False
    if is_doubled:
        return True
    if is_spanning:
        return None
    unmarked = sum('"' not in line for line in _lines(text.strip().partition("\n")[2]) if line.strip())
    return not unmarked or 0 < commas == text.count(",")


def _lines(text: str) -> Iterator[str]:
    return (match.group() for match in _LINE.finditer(text))
