"""The GLUE tasks (Wang et al., arXiv 1804.07461): their files, columns, labels and metrics."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Optional, Tuple

from pipestages.errors import UserError, suggest

TOP_SCORE = 5  # STS-B scores are from 0 to this.
_NUMBER = re.compile(r"\+?([0-9]{1,15}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?")


class Column(NamedTuple):
    """A column's name in the header, and its place where the header has other names. Negative is from the end."""

    name: str
    place: int
    test_place: Optional[int] = None  # Where test files differ.


@dataclass(frozen=True)
class GlueTask:
    """A GLUE task: its files, columns, labels and metrics.

    Attributes:
        name: the value of `task_name`, such as "sst2".
        texts: the one or two columns of text.
        label: the column of the label.
        labels: the words for the classes, in the order of the logits. Regression has none.
        metrics: the names of the official metrics.
        files: the names for the train, dev and test splits; "" where the task lacks the split.
        meanings: the usual words for the classes, where `labels` are numbers.
        skips_short_rows: whether the published files have broken rows, which everyone leaves out.
    """

    name: str
    texts: Tuple[Column, ...]
    label: Column
    labels: Tuple[str, ...] = ("0", "1")
    metrics: Tuple[str, ...] = ("accuracy",)
    files: Tuple[str, str, str] = ("train.tsv", "dev.tsv", "test.tsv")
    skips_short_rows: bool = False
    meanings: Tuple[str, ...] = ()

    @property
    def is_regression(self) -> bool:
        """Whether the label is a score, not a class."""
        return not self.labels

    @property
    def num_labels(self) -> int:
        """How many logits the model gives."""
        return len(self.labels) or 1

    def class_of(self, word: str) -> Optional[int]:
        """The number of the class that a word names, or None.

        Args:
            word: one of `labels` or `meanings`, in any letter case, with spaces or hyphens for underscores.
        """
        word = re.sub(r"[ -]", "_", word.lower())
        return next((names.index(word) for names in (self.labels, self.meanings) if word in names), None)


def _sentences(first: int, second: int) -> Tuple[Column, Column]:
    return Column("sentence1", first), Column("sentence2", second)


_LAST = Column("label", -1)
_F1_FIRST = ("f1", "accuracy")
_ENTAILMENT = ("entailment", "not_entailment")
_MNLI = GlueTask(
    "mnli",
    _sentences(8, 9),
    Column("gold_label", -1),
    ("contradiction", "entailment", "neutral"),
    files=("train.tsv", "dev_matched.tsv", "test_matched.tsv"),
)
_TASKS = (
    GlueTask(
        "cola",
        (Column("sentence", 3, 1),),
        Column("label", 1),
        metrics=("matthews_correlation", "accuracy"),
        meanings=("unacceptable", "acceptable"),
    ),
    GlueTask("sst2", (Column("sentence", 0, 1),), Column("label", 1), meanings=("negative", "positive")),
    GlueTask(
        "mrpc",
        (Column("#1 String", 3), Column("#2 String", 4)),
        Column("Quality", 0),
        metrics=_F1_FIRST,
        meanings=("not_equivalent", "equivalent"),
    ),
    GlueTask(
        "qqp",
        (Column("question1", 3, 1), Column("question2", 4, 2)),
        Column("is_duplicate", 5),
        metrics=_F1_FIRST,
        skips_short_rows=True,
        meanings=("not_duplicate", "duplicate"),
    ),
    GlueTask(
        "stsb",
        (Column("sentence1", -3, -2), Column("sentence2", -2, -1)),
        Column("score", -1),
        labels=(),
        metrics=("pearson", "spearman"),
    ),
    _MNLI,
    replace(_MNLI, name="mnli-mm", files=("train.tsv", "dev_mismatched.tsv", "test_mismatched.tsv")),
    replace(_MNLI, name="ax", texts=_sentences(1, 2), files=("", "", "test.tsv")),
    GlueTask("qnli", (Column("question", 1), Column("sentence", 2)), _LAST, _ENTAILMENT),
    GlueTask("rte", _sentences(1, 2), _LAST, _ENTAILMENT),
    GlueTask("wnli", _sentences(1, 2), _LAST, meanings=_ENTAILMENT[::-1]),
)
GLUE_TASKS = tuple(task.name for task in _TASKS)


def glue_task(name: str) -> GlueTask:
    """The GLUE task of a name.

    Args:
        name: one of `GLUE_TASKS`, however it is spelt: "sst2", "SST-2".
    """
    for task in _TASKS:
        if plain_name(task.name) == plain_name(name):
            return task
    raise UserError(f"There is no GLUE task {name!r}; they are {', '.join(GLUE_TASKS)}.{suggest(name, GLUE_TASKS)}")


def plain_name(name: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def parse_key(cell: str, task: GlueTask, is_test: bool) -> Optional[float]:
    """A label, or in a test file a row's number; None if the cell is not one."""
    if not is_test and cell in task.labels:
        return task.labels.index(cell)
    # No label reaches 1,000, so a comma in one is a decimal comma.
    number = float(cell.replace(",", "" if is_test else ".")) if _NUMBER.fullmatch(cell) else None
    if is_test:
        return number if number is not None and number.is_integer() else None
    if task.is_regression:
        return number if number is not None and number <= TOP_SCORE else None
    return task.class_of(cell if number is None else f"{number:.15g}")
