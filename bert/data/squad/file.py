"""Reading SQuAD 1.1 and 2.0 files."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Dict, Iterator, List, Optional, Tuple

from pipestages.base import values
from pipestages.base.filesystem.files import read_text
from pipestages.base.filesystem.paths import PathLike
from pipestages.base.notices import report_once
from pipestages.errors import UserError, suggest

_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Question:
    """A question about a passage.

    Attributes:
        id: what the file calls the question.
        text: the question itself.
        passage: the text that may hold the answer.
        references: the answers that count as right. Empty if the passage holds none; None if the file does not say.
        span: where the characters of the first reference start and end in the passage; None if unknown.
    """

    id: str
    text: str
    passage: str
    references: Optional[Tuple[str, ...]] = None
    span: Optional[Tuple[int, int]] = None


def read_squad(
    path: PathLike, version_2_with_negative: Optional[bool] = None, training: bool = False
) -> List[Question]:
    """The questions of a SQuAD file, in order.

    Args:
        path: a JSON file of SQuAD 1.1 or 2.0, nested as published or flat as the `datasets` library saves it.
        version_2_with_negative: whether the model may answer that there is no answer. None leaves that open, except
            in training, where it is false.
        training: insist on what training needs: every question answered, at the very place that the file gives.
    """
    questions: Dict[str, Question] = {}
    undecided = []
    for entry, passage in _entries(_load(path), str(path)):
        question = _question(entry, passage, training)
        if question.id in questions:
            raise UserError(f"{entry.where}: an earlier question has this id too, and answers are filed by id.")
        if question.references is None and entry.has("answers") and not entry.has("is_impossible"):
            undecided.append(question)
        questions[question.id] = question
    if not questions:
        raise UserError(f"{path} holds no questions.")
    # An empty list of answers means "unanswerable" beside answered questions, and "not given" in a test file.
    if version_2_with_negative and any(question.references for question in questions.values()):
        questions.update({question.id: replace(question, references=()) for question in undecided})
    _check_references(list(questions.values()), path, version_2_with_negative, training)
    return list(questions.values())


class _Node:
    """An object of the file, and where it is. Keys may be in any letter case."""

    def __init__(self, content: Any, where: str) -> None:
        if not isinstance(content, dict):
            raise UserError(f"{where}: expected an object, {{...}}, as in a SQuAD file; found {_brief(content)}.")
        self._content, self.where = content, where

    def has(self, key: str) -> bool:
        return self._content.get(key) is not None

    def get(self, key: str, convert: values.ValueType) -> Any:
        if not self.has(key):
            others = [other for other in self._content if suggest(other, [key]) and other != key]
            hint = f" Is {others[0]!r} a misspelling of it?" if others else ""
            raise UserError(f"{self.where}: {key!r} is missing.{hint}")
        try:
            return convert(self._content[key])
        except ValueError as error:
            raise UserError(f"{self.where}: {key!r} is {_brief(self._content[key])}; {error}.") from None

    def children(self, key: str, noun: str) -> Iterator["_Node"]:
        for number, content in enumerate(self.get(key, _rows), 1):
            yield _Node(content, f"{self.where}, {noun} {number}")


def _load(path: PathLike) -> List[Any]:
    """The JSON values in a file: one, or one on each line."""

    def to_object(pairs: List[Tuple[str, Any]]) -> Dict[str, Any]:
        content: Dict[str, Any] = {}
        for key, value in pairs:
            if content.setdefault(key.strip().lower(), value) is not value:
                raise UserError(f"{path}: one object has the key {key!r} twice, the second time as {_brief(value)}.")
        return content

    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty.")
    try:
        return list(_json_values(text, json.JSONDecoder(object_pairs_hook=to_object)))
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        problem = "the file is truncated. Copy it again" if is_cut else f"this is not valid JSON ({error.msg})"
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {problem}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested far more deeply than a SQuAD file.") from None
    except UserError:
        raise
    except ValueError as error:  # A number of thousands of digits.
        raise UserError(f"{path}: {error}") from None


def _json_values(text: str, decoder: json.JSONDecoder) -> Iterator[Any]:
    place = 0
    while True:
        place = _SPACE.match(text, place).end()  # type: ignore[union-attr]
        if place == len(text):
            return
        value, place = decoder.raw_decode(text, place)
        yield value


def _entries(content: List[Any], origin: str) -> Iterator[Tuple[_Node, str]]:
    """Each question with its passage."""
    content = content[0] if len(content) == 1 and isinstance(content[0], list) else content
    for number, part in enumerate(content, 1):
        node = _Node(part, f"{origin}, entry {number}" if len(content) > 1 else origin)
        is_whole_set = not any(map(node.has, ("paragraphs", "question", "context")))
        for article in node.children("data", "article") if is_whole_set else [node]:
            yield from _entries_of(article)


def _entries_of(article: _Node) -> Iterator[Tuple[_Node, str]]:
    if article.has("question") or (article.has("context") and not article.has("qas")):  # Flat: it is one question.
        yield article, article.get("context", _text)
        return
    for paragraph in [article] if article.has("qas") else article.children("paragraphs", "paragraph"):
        passage = paragraph.get("context", _text)
        for entry in paragraph.children("qas", "question"):
            yield entry, passage


def _question(entry: _Node, passage: str, training: bool) -> Question:
    name = entry.get("id", _text)
    entry.where += f" (id {name})"
    question = Question(name, entry.get("question", _text), passage)
    answers = list(entry.children("answers", "answer")) if entry.has("answers") else []
    if entry.has("is_impossible") and entry.get("is_impossible", values.boolean):
        if answers:
            raise UserError(f"{entry.where}: is_impossible is true, yet there is an answer. Remove one of the two.")
        return replace(question, references=())
    if not answers:
        return question
    spans = [_span(answer, passage, exact=training and answer is answers[0]) for answer in answers]
    return replace(question, references=tuple(answer.get("text", _text) for answer in answers), span=spans[0])


def _span(answer: _Node, passage: str, exact: bool) -> Tuple[int, int]:
    """Where an answer is. Scoring needs only its text, so unless `exact` the nearest place that has it will do."""
    text = answer.get("text", _text)
    given = answer.get("answer_start", values.integer(0)) if exact or answer.has("answer_start") else 0
    if not text.strip():
        raise UserError(f"{answer.where}: the text is empty. Mark a question without an answer with is_impossible.")
    if passage.startswith(text, given):
        return given, given + len(text)
    pattern = r"\s+".join(map(re.escape, text.split()))
    spans = [match.span(1) for match in re.finditer(f"(?=({pattern}))", passage)]
    if not spans:
        raise UserError(f"{answer.where}: {_brief(text)} is not in its passage.")
    start, end = min(spans, key=lambda span: abs(span[0] - given))
    if exact and passage[min(start, given) : max(start, given)].strip():
        raise UserError(
            f"{answer.where}: answer_start is {given}, where the passage has {_brief(passage[given:][: len(text)])}. "
            f"The nearest {_brief(text)} starts at {start}."
        )
    return start, end


def _check_references(questions: List[Question], path: PathLike, may_abstain: Optional[bool], training: bool) -> None:
    unanswerable = [question.id for question in questions if question.references == ()]
    if unanswerable and not may_abstain:
        message = f"{path}: question {unanswerable[0]} is unanswerable, as in SQuAD 2.0. Set version_2_with_negative"
        if training:
            raise UserError(f"{message} to true.")
        if may_abstain is False:
            report_once(f"{message} to true, or all {len(unanswerable)} such questions will be answered wrongly.")
    unlabelled = [question.id for question in questions if question.references is None]
    if unlabelled and training:
        raise UserError(f"{path}: question {unlabelled[0]} has no answer to train on, and is not marked is_impossible.")
    if 0 < len(unlabelled) < len(questions):
        hint = "" if may_abstain else " If they are unanswerable, set version_2_with_negative."
        report_once(
            f"{path}: {len(unlabelled)} questions have no answer and are not scored, first {unlabelled[0]}.{hint}"
        )


def _text(value: Any) -> str:
    """Unlike a config's text, this keeps the spaces at its ends, since answer_start counts them."""
    return value if isinstance(value, str) else values.text(value)


def _rows(value: Any) -> List[Any]:
    """A list. The `datasets` library keeps a list of answers as an object of two lists."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(value, row)) for row in zip(*columns)]
    if not isinstance(value, list):
        raise ValueError("expected a list, [...]")
    return value


def _brief(value: Any) -> str:
    if isinstance(value, (dict, list)):
        return "an object" if isinstance(value, dict) else "a list"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
