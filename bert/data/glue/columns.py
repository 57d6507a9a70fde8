"""Finding a task's columns in a table: by the names in its header, or else by their places."""

from typing import List, NamedTuple, Optional, Sequence

from bert.data.glue.table import Row
from bert.data.glue.tasks import Column, GlueTask, parse_key, plain_name
from pipestages.errors import UserError

HEADER_WITHIN = 10  # Rows; those above the header are titles and notes.
# What the `datasets` library, and people, call GLUE's columns.
_OTHER_NAMES = {
    "sentence": ["text"],
    "sentence1": ["premise", "text1"],
    "sentence2": ["hypothesis", "text2"],
    "1string": ["sentence1", "text1"],
    "2string": ["sentence2", "text2"],
    "index": ["idx", "id"],
    "id": ["idx", "index"],
    **{name: ["label"] for name in ("quality", "isduplicate", "score", "goldlabel")},
}


class Layout(NamedTuple):
    """Where a table has the task's columns.

    Attributes:
        start: how many rows come before the examples.
        texts: the place of each text.
        key: the place of the label, or in a test file that of the row's number, if it has one.
        width: how many cells a row has.
    """

    start: int
    texts: List[int]
    key: Optional[int]
    width: int


def columns_of(task: GlueTask, is_test: bool) -> List[Column]:
    """The texts, and last the column whose form can be checked: the label, or else the row's number."""
    texts = [Column(name, test if is_test and test is not None else place) for name, place, test in task.texts]
    return [*texts, Column("id" if task.name == "qqp" else "index", 0) if is_test else task.label]


def by_name(top: Sequence[Row], task: GlueTask, is_test: bool, origin: object) -> Optional[Layout]:
    """None if none of the first rows names the columns."""
    for number, row in enumerate(top):
        *texts, key = (_place(column, row, origin) for column in columns_of(task, is_test))
        if None not in texts and (key is not None or is_test):
            key = 0 if key is None and 0 not in texts else key  # GLUE's place for the row's number.
            return Layout(number + 1, [place or 0 for place in texts], key, row.width)
    return None


def by_place(first: Row, task: GlueTask, is_test: bool, origin: object) -> Layout:
    """For a table without a header, or with other names in it."""
    columns = columns_of(task, is_test)
    advice = f"use GLUE's layout or a header that names {', '.join(column.name for column in columns)}."
    places = [column.place if column.place >= 0 else first.width + column.place for column in columns]
    if min(places) < 0 or max(places) >= first.width or len(set(places)) < len(places):
        problem = f"{counted(first.width)} too few for {task.name}"
        raise UserError(f"{origin}, line {first.line}: {problem}. Separate the columns with tabs, and {advice}")
    # A first row with a bad label must be refused, not vanish as a header. CoLA's labelled files have no header.
    key = first.cells[places[-1]]
    is_name = parse_key(key, task, is_test) is None and bool(key) and not any(map(str.isdigit, key))
    is_header = is_name and (is_test or task.name != "cola")
    # A header that knows one text's name has all of them in their places, or a column has been lost or moved.
    names = [plain_name(cell) for cell in first.cells]
    texts = {plain_name(column.name): place for column, place in zip(columns[:-1], places)}
    if is_header and texts.keys() & set(names) and any(names[place] != name for name, place in texts.items()):
        raise UserError(f"{origin}, line {first.line}: these are not the columns of {task.name}; {advice}")
    return Layout(int(is_header), places[:-1], places[-1], first.width)


def counted(columns: int) -> str:
    return "1 column is" if columns == 1 else f"{columns} columns are"


def _place(column: Column, header: Row, origin: object) -> Optional[int]:
    names, own = [plain_name(cell) for cell in header.cells], plain_name(column.name)
    name = next((name for name in [own, *_OTHER_NAMES.get(own, ())] if name in names), None)
    if name is not None and names.count(name) > 1:
        raise UserError(f"{origin}, line {header.line}: two columns are called {column.name}. Rename one.")
    return None if name is None else names.index(name)
