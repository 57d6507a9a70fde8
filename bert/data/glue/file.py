"""Reading a split of a GLUE task from its table."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Iterator, List, Optional, Tuple

import numpy as np

from bert.data.glue import columns, table
from bert.data.glue.table import Row
from bert.data.glue.tasks import TOP_SCORE, GlueTask, parse_key
from pipestages.base.filesystem.files import read_text
from pipestages.base.filesystem.listing import listed
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path
from pipestages.base.notices import report_once
from pipestages.errors import UserError

_SPLITS = ("train", "dev", "test")
_DEV_NAMES = ("dev", "validation", "valid", "val")
_SUFFIXES = (".tsv", ".csv", ".txt")
_DELIMITERS = "\t,;"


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
    path: AnyPath
    texts: Tuple[List[str], ...]
    labels: Optional[np.ndarray]
    indices: List[int]

    def __len__(self) -> int:
        return len(self.indices)


def read_glue(task: GlueTask, data_dir: PathLike, split: str) -> GlueRows:
    """Read one split of a GLUE task.

    Args:
        task: the task, from `glue_task`.
        data_dir: the folder of the task's TSV or CSV files.
        split: "train", "dev" or "test".
    """
    path = _find(task, as_path(data_dir), split)
    reader, text = _Reader(task, path, split == "test"), read_text(path)
    delimiter = reader.delimiter_of(text)
    is_quoted = delimiter != "\t" or table.quoting(text)
    if is_quoted is None:
        with contextlib.suppress(UserError):  # Marks that open in one row and close in another may be text.
            rows = reader.read(table.plain_rows(text), may_skip=False)
            report_once(f"{path}: every line is a whole example, so quotation marks are taken as text.")
            return rows
    elif not is_quoted:
        return reader.read(table.plain_rows(text), may_skip=task.skips_short_rows and split != "test")
    if delimiter == "\t":
        report_once(f"{path} is quoted as a spreadsheet quotes; the marks round its cells are removed.")
    return reader.read(table.quoted_rows(text, delimiter, path), may_skip=False)


def _find(task: GlueTask, folder: AnyPath, split: str) -> AnyPath:
    name = task.files[_SPLITS.index(split)]
    if not name:
        raise UserError(f"The task {task.name} has only a test split. Train on mnli, then predict with it.")
    if not folder.is_dir():
        raise UserError(f"data_dir is {folder}, which is not a folder. It should be the one that holds {name}.")
    stem = name[: -len(_SUFFIXES[0])]
    stems = [stem.replace("dev", word) for word in _DEV_NAMES] + ["diagnostic"] * (task.name == "ax")
    present = {path.name.lower(): path for path in listed(folder)}
    names = (stem + suffix for suffix in _SUFFIXES for stem in stems)
    return next((present[name] for name in names if name in present), folder / name)


@dataclass(frozen=True)
class _Reader:
    """Turns rows into examples, one at a time, so that only the task's columns are kept."""

    task: GlueTask
    path: AnyPath
    is_test: bool

    def delimiter_of(self, text: str) -> str:
        """The one with which the header names the columns; or else the one that the file's suffix says."""
        usual = "," if self.path.suffix.lower() == ".csv" else "\t"
        for delimiter in sorted(_DELIMITERS, key=lambda delimiter: delimiter != usual):
            top = list(itertools.islice(table.plain_rows(text, delimiter), columns.HEADER_WITHIN))
            layout = columns.by_name(top, self.task, self.is_test, self.path)
            if layout and (layout.width > 1 or delimiter == usual):
                return delimiter
        return usual

    def read(self, rows: Iterator[Row], may_skip: bool) -> GlueRows:
        top = list(itertools.islice(rows, columns.HEADER_WITHIN))
        layout = self._layout(top)
        texts: Tuple[List[str], ...] = tuple([] for _ in layout.texts)
        keys: List[float] = []
        for row in self._whole(itertools.chain(top[layout.start :], rows), layout.width, may_skip):
            keys.append(len(keys) if layout.key is None else self._key(row, layout.key))
            for cells, place in zip(texts, layout.texts):
                cells.append(row.cells[place])
        if not keys:
            raise UserError(f"{self.path} holds no examples.")
        for cells, place in zip(texts, layout.texts):
            if not any(cells):
                raise UserError(f"{self.path}: column {place + 1} should hold text, but is empty in every row.")
        if self.is_test:
            return GlueRows(self.task, self.path, texts, None, [int(key) for key in keys])
        labels = np.array(keys, np.float32 if self.task.is_regression else np.int32)
        return GlueRows(self.task, self.path, texts, labels, list(range(len(keys))))

    def _layout(self, top: List[Row]) -> columns.Layout:
        if not top:
            raise UserError(f"{self.path} holds no examples.")
        layout = columns.by_name(top, self.task, self.is_test, self.path)
        if layout is None:
            return columns.by_place(top[0], self.task, self.is_test, self.path)
        header = top[layout.start - 1]
        for row in top[: layout.start - 1]:
            key = "" if layout.key is None or row.width < layout.width else row.cells[layout.key]
            if parse_key(key, self.task, self.is_test) is not None:
                raise UserError(
                    f"{self.path}, line {row.line}: this is an example, but the header is below it, on line "
                    f"{header.line}. Move the header to the top."
                )
        return layout

    def _whole(self, rows: Iterator[Row], width: int, may_skip: bool) -> Iterator[Row]:
        ahead, rows = itertools.tee(rows)
        skipped = []
        for row, following in itertools.zip_longest(rows, itertools.islice(ahead, 1, None)):
            where, usual = f"{self.path}, line {row.line}", f"the first row has {width}"
            if len(row.cells) > width and row.width > width:
                raise UserError(f"{where}: {columns.counted(row.width)} too many; {usual}. Does a text need quotes?")
            if len(row.cells) >= width:
                yield row
            elif may_skip and following:
                skipped.append(row.line)
            else:
                cause = "Is a cell missing, or a line break outside quotes?" if following else "Is the file truncated?"
                raise UserError(f"{where}: {columns.counted(len(row.cells))} too few; {usual}. {cause}")
        if skipped:
            report_once(f"{self.path}: left out {len(skipped)} short rows, the first on line {skipped[0]}.")

    def _key(self, row: Row, place: int) -> float:
        key = parse_key(row.cells[place], self.task, self.is_test)
        if key is None:
            raise UserError(
                f"{self.path}, line {row.line}: column {place + 1} is {row.cells[place][:60]!r}, but "
                f"{_expected(self.task, self.is_test)}."
            )
        return key


def _expected(task: GlueTask, is_test: bool) -> str:
    if is_test:
        return "a test file has the row's number there"
    if task.is_regression:
        return f"a score of {task.name} is a number from 0 to {TOP_SCORE}"
    return f"the labels of {task.name} are {', '.join(task.labels)}"
