"""Reading GLUE's TSV files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from bert.data.glue.tasks import TOP_SCORE, Column, GlueTask, plain_name
from pipestages.base.files import PathLike, read_text
from pipestages.base.notices import report_once
from pipestages.errors import UserError

_SPLITS = ("train", "dev", "test")
_HEADER_WITHIN = 10  # Rows; those above the header are titles and notes.
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_NUMBER = re.compile(r"\+?([0-9]{1,15}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?")


@dataclass(frozen=True, eq=False)
class GlueRows:
    """The rows of one split of a GLUE task.

    Attributes:
        task: the task.
        path: the file that they were read from.
        texts: for each of the task's one or two text columns, every row's text.
        labels: class numbers, or scores; None in the test split.
        indices: what each row is called in a file of predictions.
    """

    task: GlueTask
    path: Path
    texts: Tuple[List[str], ...]
    labels: Optional[np.ndarray]
    indices: List[int]

    def __len__(self) -> int:
        return len(self.indices)


class _Row(NamedTuple):
    line: int
    cells: List[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that a spreadsheet leaves at the end."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell)


# The rows below the header, if there is one; the place of each column; and how many cells a row has.
_Table = Tuple[List[_Row], List[int], int]


def read_glue(task: GlueTask, data_dir: PathLike, split: str) -> GlueRows:
    """Read one split of a GLUE task.

    Args:
        task: the task, from `glue_task`.
        data_dir: the folder of the task's TSV files.
        split: "train", "dev" or "test".
    """
    path, is_test = _find(task, Path(data_dir), split), split == "test"
    texts = [Column(name, test if is_test and test is not None else place) for name, place, test in task.texts]
    # The last of the columns is the one whose form can be checked: the label, or else the row's number.
    columns = [*texts, Column("id" if task.name == "qqp" else "index", 0) if is_test else task.label]
    rows, places, width = _locate_columns(_read_rows(path), columns, task, path, is_test)
    rows = _whole_rows(rows, width, path, task.skips_short_rows and not is_test)
    if not rows:
        raise UserError(f"{path} holds no examples.")

    keys = []
    for row in rows:
        cell = row.cells[places[-1]]
        key = _parse_key(cell, task, is_test)
        if key is None:
            raise UserError(
                f"{path}, line {row.line}: column {places[-1] + 1} is {cell[:60]!r}, but {_expected(task, is_test)}."
            )
        keys.append(key)
    found = tuple([row.cells[place] for row in rows] for place in places[:-1])
    for place, cells in zip(places, found):
        if not any(cells):
            raise UserError(f"{path}: column {place + 1} should hold text, but is empty in every row.")
    if is_test:
        return GlueRows(task, path, found, None, [int(key) for key in keys])
    labels = np.array(keys, np.float32 if task.is_regression else np.int32)
    return GlueRows(task, path, found, labels, list(range(len(rows))))


def _find(task: GlueTask, folder: Path, split: str) -> Path:
    name = task.files[_SPLITS.index(split)]
    if not name:
        raise UserError(f"The task {task.name} has only a test split. Train on mnli, then predict with it.")
    if not folder.is_dir():
        raise UserError(f"data_dir is {folder}, which is not a folder. It should be the one that holds {name}.")
    names = [name, "diagnostic.tsv"] if task.name == "ax" else [name]
    matches = [path for path in sorted(folder.iterdir(), reverse=True) if path.name.lower() in names]
    return matches[0] if matches else folder / name


def _read_rows(path: Path) -> List[_Row]:
    """The rows that are not blank. Quotation marks are ordinary text, unless a spreadsheet plainly added them."""
    lines = enumerate(read_text(path).split("\n"), 1)
    rows = [_Row(number, [cell.strip() for cell in line.split("\t")]) for number, line in lines if line.strip()]
    if _is_quoted(rows):
        report_once(f"{path} is quoted as a spreadsheet quotes; the marks round its cells are removed.")
        rows = [_Row(line, [_unquote(cell) for cell in cells]) for line, cells in rows]
    return [row for row in rows if any(row.cells)]


def _is_quoted(rows: Sequence[_Row]) -> bool:
    """Whether every cell with a quotation mark is well quoted, and the quoting is more than a remark in quotes."""
    marked = [cell for row in rows for cell in row.cells if '"' in cell]
    if not marked or not all(map(_QUOTED.fullmatch, marked)):
        return False
    with_commas = [cell for row in rows for cell in row.cells if "," in cell]
    return (
        any('""' in cell for cell in marked)
        or all(any('"' in cell for cell in row.cells) for row in rows[1:])
        or (bool(with_commas) and all('"' in cell for cell in with_commas))
    )


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if cell.startswith('"') else cell


def _locate_columns(rows: List[_Row], columns: Sequence[Column], task: GlueTask, path: Path, is_test: bool) -> _Table:
    wanted = [plain_name(column.name) for column in columns]
    for number, row in enumerate(rows[:_HEADER_WITHIN]):
        names = [plain_name(cell) for cell in row.cells]
        if all(name in names for name in wanted):
            twice = [column.name for column, name in zip(columns, wanted) if names.count(name) > 1]
            if twice:
                raise UserError(f"{path}, line {row.line}: two columns are called {twice[0]}. Rename one.")
            return rows[number + 1 :], [names.index(name) for name in wanted], row.width
    return _columns_by_place(rows, columns, task, path, is_test)


def _columns_by_place(rows: List[_Row], columns: Sequence[Column], task: GlueTask, path: Path, is_test: bool) -> _Table:
    """As `_locate_columns`, for a file without a header or with other names in it."""
    if not rows:
        raise UserError(f"{path} holds no examples.")
    first = rows[0]
    advice = f"use GLUE's layout or a header that names {', '.join(column.name for column in columns)}."
    places = [column.place if column.place >= 0 else first.width + column.place for column in columns]
    if min(places) < 0 or max(places) >= first.width or len(set(places)) < len(places):
        problem = f"{_count(first.width)} too few for {task.name}"
        raise UserError(f"{path}, line {first.line}: {problem}. Separate the columns with tabs, and {advice}")
    # A first row with a bad label must be refused, not vanish as a header. CoLA's labelled files have no header.
    key = first.cells[places[-1]]
    is_name = _parse_key(key, task, is_test) is None and bool(key) and not any(map(str.isdigit, key))
    is_header = is_name and (is_test or task.name != "cola")
    # A header that knows one text's name has all of them in their places, or a column has been lost or moved.
    names = [plain_name(cell) for cell in first.cells]
    texts = {plain_name(column.name): place for column, place in zip(columns[:-1], places)}
    if is_header and texts.keys() & set(names) and any(names[place] != name for name, place in texts.items()):
        raise UserError(f"{path}, line {first.line}: these are not the columns of {task.name}; {advice}")
    return rows[is_header:], places, first.width


def _whole_rows(rows: List[_Row], width: int, path: Path, skip_short: bool) -> List[_Row]:
    whole, skipped = [], []
    for row in rows:
        if row.width > width:
            raise UserError(
                f"{path}, line {row.line}: {_count(row.width)} too many; the first row has {width}. "
                "Is there a tab inside a text?"
            )
        if len(row.cells) >= width:
            whole.append(row)
        elif skip_short and row is not rows[-1]:
            skipped.append(row.line)
        else:
            cause = "Is the file truncated?" if row is rows[-1] else "Is a tab missing, or a line break inside a text?"
            raise UserError(
                f"{path}, line {row.line}: {_count(len(row.cells))} too few; the first row has {width}. {cause}"
            )
    if skipped:
        report_once(f"{path}: left out {len(skipped)} short rows, the first on line {skipped[0]}.")
    return whole


def _parse_key(cell: str, task: GlueTask, is_test: bool) -> Optional[float]:
    """A label or a row's number, or None if the cell is not one."""
    if not is_test and cell in task.labels:
        return task.labels.index(cell)
    # No label reaches 1,000, so a comma in one is a decimal comma.
    number = float(cell.replace(",", "" if is_test else ".")) if _NUMBER.fullmatch(cell) else None
    if is_test:
        return number if number is not None and number.is_integer() else None
    if task.is_regression:
        return number if number is not None and number <= TOP_SCORE else None
    word = re.sub(r"[ -]", "_", cell.lower()) if number is None else f"{number:.15g}"
    return task.labels.index(word) if word in task.labels else None


def _expected(task: GlueTask, is_test: bool) -> str:
    if is_test:
        return "a test file has the row's number there"
    if task.is_regression:
        return f"a score of {task.name} is a number from 0 to {TOP_SCORE}"
    return f"the labels of {task.name} are {', '.join(task.labels)}"


def _count(columns: int) -> str:
    return "1 column is" if columns == 1 else f"{columns} columns are"
