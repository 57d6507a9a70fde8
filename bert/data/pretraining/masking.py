"""From documents to masked sentence pairs, by the recipe of Devlin et al. (arXiv 1810.04805, appendix A)."""

from dataclasses import dataclass, replace
from typing import Iterator, List, NamedTuple, Sequence, Tuple

import numpy as np

from bert.data.pretraining.layouts import fewest_masked, fields_of, to_static
from bert.data.shape import SPECIAL_SLOTS, Shape
from bert.data.source import Arrays
from pipestages.errors import UserError

Document = Sequence[np.ndarray]  # The ids of each sentence; none is empty.


@dataclass(frozen=True)
class Masking:
    """The settings for making pre-training examples from text.

    Attributes:
        masked_lm_prob: the fraction of tokens that are to be predicted.
        short_seq_prob: the fraction of examples that aim at a random shorter length, as fine-tuning inputs have.
        duplicate_factor: how many times the text is used, each time with other pairs and masks.
        seed: fixes every choice.
    """

    masked_lm_prob: float = 0.15
    short_seq_prob: float = 0.1
    duplicate_factor: int = 5
    seed: int = 12345

    def __post_init__(self) -> None:
        for name in ("masked_lm_prob", "short_seq_prob"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"{name} is {getattr(self, name)}, but must be from 0 to 1.")
        if self.duplicate_factor < 1:
            raise UserError(f"duplicate_factor is {self.duplicate_factor}, but must be at least 1.")


class Symbols(NamedTuple):
    """The ids that masking needs. A random replacement is one of `words`."""

    cls: int
    sep: int
    mask: int
    words: np.ndarray
    second_segment: int = 1


class Pair(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    is_random: bool


def seeded(*numbers: int) -> np.random.RandomState:
    """A generator for any integers. RandomState is the one whose draws numpy keeps the same in every release."""
    return np.random.RandomState([number % 2**32 for number in numbers])


def sentence_pairs(
    documents: Sequence[Document], shape: Shape, masking: Masking, random: np.random.RandomState
) -> List[Pair]:
    """Pairs from `duplicate_factor` passes over the documents, shuffled."""
    pairs = [
        pair
        for _ in range(masking.duplicate_factor)
        for number in range(len(documents))
        for pair in _pairs_of(documents, number, shape.seq_length - SPECIAL_SLOTS, masking.short_seq_prob, random)
    ]
    return [pairs[number] for number in random.permutation(len(pairs))]


def mask_pairs(
    pairs: Sequence[Pair], symbols: Symbols, shape: Shape, fraction: float, random: np.random.RandomState
) -> Arrays:
    """Examples in the layout of `shape`, with `fraction` of their tokens chosen for prediction."""
    plain = {
        field.name: np.zeros((len(pairs), field.length), np.float32 if field.is_float else np.int32)
        for field in fields_of(replace(shape, static_mask=False))
    }
    for row, (first, second, is_random) in enumerate(pairs):
        ids = np.concatenate([[symbols.cls], first, [symbols.sep], second, [symbols.sep]])
        wanted = max(1, round(len(ids) * fraction), fewest_masked(len(ids), shape) if shape.static_mask else 0)
        chosen = np.sort(random.permutation(len(ids) - SPECIAL_SLOTS)[: min(wanted, shape.max_predictions_per_seq)])
        positions = chosen + 1 + (chosen >= len(first))  # Past [CLS], and past the first [SEP].
        plain["masked_lm_positions"][row, : len(chosen)] = positions
        plain["masked_lm_ids"][row, : len(chosen)] = ids[positions]
        plain["masked_lm_weights"][row, : len(chosen)] = 1
        plain["input_ids"][row, : len(ids)] = ids
        plain["input_mask"][row, : len(ids)] = 1
        plain["segment_ids"][row, len(first) + 2 : len(ids)] = symbols.second_segment
        plain["next_sentence_labels"][row] = is_random
    _hide(plain, symbols, random)
    return to_static(plain) if shape.static_mask else plain


def _hide(plain: Arrays, symbols: Symbols, random: np.random.RandomState) -> None:
    """Of the chosen tokens, turn 80% into [MASK] and 10% into a random word, and keep 10%."""
    chosen = np.nonzero(plain["masked_lm_weights"])
    draws = random.random_sample(len(chosen[0]))
    unmasked = np.where(draws < 0.9, random.choice(symbols.words, len(draws)), plain["masked_lm_ids"][chosen])
    plain["input_ids"][chosen[0], plain["masked_lm_positions"][chosen]] = np.where(draws < 0.8, symbols.mask, unmasked)


def _pairs_of(
    documents: Sequence[Document], number: int, room: int, short_share: float, random: np.random.RandomState
) -> Iterator[Pair]:
    document, start = documents[number], 0
    while start < len(document):
        target = random.randint(2, room + 1) if random.random_sample() < short_share else room
        end = _fill(document, start, target)
        middle = random.randint(start + 1, end) if end - start > 1 else end
        first = np.concatenate(document[start:middle])
        is_random = middle == end or random.random_sample() < 0.5
        if is_random:
            second = _random_text(documents, number, target - len(first), random)
            start = middle  # The sentences that would have been B are used by the next pair.
        else:
            second, start = np.concatenate(document[middle:end]), end
        lengths = trimmed_lengths(len(first), len(second), room)
        yield Pair(_trim(first, lengths[0], random), _trim(second, lengths[1], random), is_random)


def _fill(document: Document, start: int, target: int) -> int:
    """The end of the shortest run of sentences from `start`, one at least, that has `target` tokens."""
    end, length = start + 1, len(document[start])
    while end < len(document) and length < target:
        end, length = end + 1, length + len(document[end])
    return end


def _random_text(documents: Sequence[Document], avoid: int, target: int, random: np.random.RandomState) -> np.ndarray:
    step = random.randint(1, len(documents)) if len(documents) > 1 else 0
    document = documents[(avoid + step) % len(documents)]
    start = random.randint(len(document))
    return np.concatenate(document[start : _fill(document, start, target)])


def trimmed_lengths(first: int, second: int, room: int) -> Tuple[int, int]:
    """The lengths left by taking tokens from the longer text, or from the second if they are level, until both fit."""
    first = min(first, max(room - second, (room + 1) // 2))
    return first, min(second, room - first)


def _trim(ids: np.ndarray, length: int, random: np.random.RandomState) -> np.ndarray:
    """Drop each token too many from either end with even odds."""
    start = random.binomial(len(ids) - length, 0.5) if len(ids) > length else 0
    return ids[start : start + length]
