"""Cutting passages into overlapping windows: `[CLS] question [SEP] window [SEP]`."""

from typing import Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from bert.data.shape import SPECIAL_SLOTS, Shape
from bert.data.source import PairSource
from bert.data.squad.file import Question
from bert.data.tokenizer import Tokenizer
from pipestages.base.notices import report_once
from pipestages.errors import UserError

FIRST_UNIQUE_ID = 1_000_000_000


class Window(NamedTuple):
    """Example number `row` holds `length` tokens of the passage, from token `start`, in the slots from `slot`."""

    row: int
    start: int
    length: int
    slot: int


class SquadWindows(PairSource):
    """A source of SQuAD examples, one for each window of each question's passage.

    A window that lacks any part of the answer has position 0, [CLS], as its target.

    Args:
        questions: the questions, from `read_squad`.
        tokenizer: turns text into ids.
        shape: the sizes that the examples must fit.
        doc_stride: how many tokens each window starts after the one before. It is the step, not the overlap.
        max_query_length: longer questions are cut to this many tokens.

    Attributes:
        questions: as given.
        windows: for each question, its windows.
        offsets: for each question, where the characters of each token of its passage start and end.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        tokenizer: Tokenizer,
        shape: Shape,
        doc_stride: int = 128,
        max_query_length: int = 64,
    ) -> None:
        if min(doc_stride, max_query_length) < 1:
            raise UserError(f"doc_stride ({doc_stride}) and max_query_length ({max_query_length}) must be at least 1.")
        numbers = {passage: n for n, passage in enumerate(dict.fromkeys(question.passage for question in questions))}
        passages = tokenizer.encode_with_offsets(list(numbers))
        queries = _queries(questions, tokenizer, max_query_length)
        self.questions, self.seq_length = questions, shape.seq_length
        self.offsets = [passages[numbers[question.passage]][1] for question in questions]
        self.windows: List[List[Window]] = []

        first: List[Tuple[int, int, int]] = []
        second, targets, unreachable = [], [], []
        for number, (question, query, offsets) in enumerate(zip(questions, queries, self.offsets)):
            room = shape.seq_length - SPECIAL_SLOTS - len(query)
            if room < 1:
                raise UserError(
                    f"Question {question.id} has {len(query)} tokens, which leaves no room for its passage in a "
                    f"seq_length of {shape.seq_length}. Raise seq_length, or lower max_query_length."
                )
            cuts = enumerate(_cuts(len(offsets), room, doc_stride), len(first))
            self.windows.append([Window(row, start, length, len(query) + 2) for row, (start, length) in cuts])
            answer = _answer_tokens(question, offsets)
            for window in self.windows[-1]:
                first.append((len(passages) + number, 0, len(query)))
                second.append((numbers[question.passage], window.start, window.length))
                targets.append(_target(window, answer))
            if question.span and not any(start for start, _ in targets[-len(self.windows[-1]) :]):
                unreachable.append(question)

        _report(
            unreachable,
            "have an answer that no window holds whole, or that has no token, so it counts as absent. A longer "
            "seq_length or a shorter doc_stride may help",
        )
        starts, ends = np.array(targets, np.int32).T
        unique_ids = FIRST_UNIQUE_ID + np.arange(len(first), dtype=np.int32)
        columns = {"unique_ids": unique_ids, "start_positions": starts, "end_positions": ends}
        texts = [ids for ids, _ in passages] + queries
        super().__init__(texts, np.array(first), np.array(second), columns, tokenizer, shape)


def _queries(questions: Sequence[Question], tokenizer: Tokenizer, limit: int) -> List[np.ndarray]:
    queries = tokenizer.encode([question.text for question in questions])
    long = [question for question, ids in zip(questions, queries) if len(ids) > limit]
    _report(long, f"are cut to the max_query_length of {limit} tokens")
    return [ids[-limit:] if tokenizer.truncates_left else ids[:limit] for ids in queries]


def _report(questions: Sequence[Question], fate: str) -> None:
    if questions:
        report_once(f"{len(questions):,} questions, first {questions[0].id}, {fate}.")


def _cuts(tokens: int, room: int, stride: int) -> Iterator[Tuple[int, int]]:
    """Starts and lengths that cover every token. An empty passage still gets a window, so that it gets an answer."""
    start = 0
    while start + room < tokens:
        yield start, room
        start += min(room, stride)
    yield start, tokens - start


def _answer_tokens(question: Question, offsets: np.ndarray) -> Optional[Tuple[int, int]]:
    """The first and last tokens that share a character with the answer."""
    if question.span is None:
        return None
    (inside,) = np.nonzero((offsets[:, 1] > question.span[0]) & (offsets[:, 0] < question.span[1]))
    return (inside[0], inside[-1]) if len(inside) else None


def _target(window: Window, answer: Optional[Tuple[int, int]]) -> Tuple[int, int]:
    if answer is None or answer[0] < window.start or answer[1] >= window.start + window.length:
        return 0, 0
    return answer[0] - window.start + window.slot, answer[1] - window.start + window.slot
