"""From start and end logits to answers, and the files that hold them."""

import json
from dataclasses import dataclass
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from bert.data.squad.windows import SquadWindows, Window
from pipestages.base.filesystem.files import atomic_write
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path
from pipestages.errors import UserError

_NO_SPAN_ODDS = 1e9  # JSON has no infinity.


@dataclass(frozen=True)
class Decoding:
    """The settings for choosing a SQuAD answer. Each field is the config key of the same name.

    Attributes:
        n_best_size: how many starts and ends of each window are paired, and how many candidates are kept.
        max_answer_length: the most tokens in an answer.
        version_2_with_negative: whether "" is a possible answer.
        null_score_diff_threshold: "" is chosen when its score beats the best span's by more than this.
    """

    n_best_size: int = 20
    max_answer_length: int = 30
    version_2_with_negative: bool = False
    null_score_diff_threshold: float = 0.0

    def __post_init__(self) -> None:
        for name in ("n_best_size", "max_answer_length"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} is {getattr(self, name)}, but must be at least 1.")


class Candidate(NamedTuple):
    text: str
    start_logit: float
    end_logit: float
    probability: float = 0.0

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


@dataclass(frozen=True)
class Answer:
    """The answer to a question.

    Attributes:
        text: characters of the passage, or "" for no answer.
        candidates: the best different texts, best first, with a softmax of their scores. In SQuAD 2.0 "" is one.
        null_odds: the score of "" less that of the best span.
    """

    text: str
    candidates: Tuple[Candidate, ...]
    null_odds: float

    @property
    def no_answer_probability(self) -> float:
        """The probability of the candidate ""; 0 if it is none of them."""
        return next((candidate.probability for candidate in self.candidates if not candidate.text), 0.0)


def decode_answers(
    windows: SquadWindows, start_logits: np.ndarray, end_logits: np.ndarray, decoding: Optional[Decoding] = None
) -> Dict[str, Answer]:
    """Each question's answer, by id.

    Args:
        windows: the examples that the model was given.
        start_logits: each token's logit for starting the answer, with a row for each window, in order.
        end_logits: the same for ending it.
        decoding: how an answer is chosen; None is `Decoding()`.
    """
    decoding = decoding or Decoding()
    expected = (len(windows), windows.seq_length)
    if not np.shape(start_logits) == np.shape(end_logits) == expected:
        raise ValueError(f"The logits have shapes {np.shape(start_logits)} and {np.shape(end_logits)}, not {expected}.")
    answers = {}
    for question, own, offsets in zip(windows.questions, windows.windows, windows.offsets):
        rows = slice(own[0].row, own[-1].row + 1)
        starts, ends = np.asarray(start_logits[rows], np.float64), np.asarray(end_logits[rows], np.float64)
        if not (np.isfinite(starts).all() and np.isfinite(ends).all()):
            raise UserError(f"The logits for question {question.id} are not finite. Check the weights and precision.")
        spans: Dict[str, Candidate] = {}
        for start_logit, end_logit, first, last in _ranked_spans(own, starts, ends, decoding):
            text = question.passage[offsets[first, 0] : offsets[last, 1]]
            spans.setdefault(text, Candidate(text, start_logit, end_logit))
            if len(spans) == decoding.n_best_size:
                break
        # One window that holds the answer is enough, so the window surest of having one speaks for "".
        surest = np.argmin(starts[:, 0] + ends[:, 0])
        null = Candidate("", float(starts[surest, 0]), float(ends[surest, 0]))
        answers[question.id] = _choose(list(spans.values()), null, decoding)
    return answers


def write_answers(answers: Mapping[str, Answer], folder: PathLike, version_2_with_negative: bool = False) -> AnyPath:
    """Write predictions.json, whose path is returned, and best_predictions.json.

    Args:
        answers: the answers by id, from `decode_answers`.
        folder: where to write; it is made if need be.
        version_2_with_negative: write SQuAD 2.0's format, and null_odds.json too.
    """
    folder = as_path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files: Dict[str, Any] = {
        "best_predictions.json": {id: [c._asdict() for c in answer.candidates] for id, answer in answers.items()},
        "predictions.json": {id: answer.text for id, answer in answers.items()},
    }
    if version_2_with_negative:
        files["null_odds.json"] = {id: answer.null_odds for id, answer in answers.items()}
        files["predictions.json"] = {
            id: {"prediction_text": answer.text, "no_answer_probability": answer.no_answer_probability}
            for id, answer in answers.items()
        }
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(json.dumps(content, indent=2) + "\n")
    return folder / "predictions.json"


def _ranked_spans(
    windows: Sequence[Window], starts: np.ndarray, ends: np.ndarray, decoding: Decoding
) -> Iterator[Tuple[float, float, int, int]]:
    """(start logit, end logit, first token, last token) of every allowed span, best first."""
    owners = _owners(windows)
    found = []
    for number, window in enumerate(windows):
        shift = window.start - window.slot
        firsts, lasts = (_best_tokens(logits[number], window, decoding.n_best_size) for logits in (starts, ends))
        firsts = firsts[owners[firsts] == number]
        lengths = lasts - firsts[:, None] + 1
        pairs = np.nonzero((lengths >= 1) & (lengths <= decoding.max_answer_length))
        firsts, lasts = firsts[pairs[0]], lasts[pairs[1]]
        found.append((starts[number, firsts - shift], ends[number, lasts - shift], firsts, lasts))
    columns = [np.concatenate(column) for column in zip(*found)]
    order = np.argsort(-(columns[0] + columns[1]), kind="stable")
    return zip(*(column[order].tolist() for column in columns))


def _best_tokens(logits: np.ndarray, window: Window, count: int) -> np.ndarray:
    """Those of the `count` best slots that are in the passage, as its token numbers.

    Padding is not ranked. Its logits mean nothing, and would otherwise make the answer depend on seq_length.
    """
    places = np.argsort(-logits[: window.slot + window.length + 1], kind="stable")[:count] - window.slot
    return places[(places >= 0) & (places < window.length)] + window.start


def _owners(windows: Sequence[Window]) -> np.ndarray:
    """For each token of a passage, the window that gives it most context on its shorter side; then the longest."""
    count = windows[-1].start + windows[-1].length
    owners, best = np.zeros(count, int), np.full(count, -1.0)
    for number, window in enumerate(windows):
        tokens, before = slice(window.start, window.start + window.length), np.arange(window.length)
        context = np.minimum(before, before[::-1]) + 0.01 * window.length
        owners[tokens] = np.where(context > best[tokens], number, owners[tokens])
        best[tokens] = np.maximum(context, best[tokens])
    return owners


def _choose(spans: List[Candidate], null: Candidate, decoding: Decoding) -> Answer:
    null_odds = null.score - spans[0].score if spans else _NO_SPAN_ODDS
    abstains = not spans or (decoding.version_2_with_negative and null_odds > decoding.null_score_diff_threshold)
    candidates = spans + [null] if decoding.version_2_with_negative or not spans else spans
    candidates = sorted(candidates, key=lambda candidate: -candidate.score)
    weights = np.exp([candidate.score - candidates[0].score for candidate in candidates])
    weighted = tuple(c._replace(probability=p) for c, p in zip(candidates, (weights / weights.sum()).tolist()))
    return Answer("" if abstains else spans[0].text, weighted, null_odds)
