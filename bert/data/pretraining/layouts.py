"""The two layouts of a pre-training example: plain (Google's), and static mask (Graphcore's).

With L = 8 and P = 2, the text `[CLS] a [MASK] [SEP] c [SEP]` is stored as:

    plain   input_ids       [CLS]   a    [MASK] [SEP]   c    [SEP]   0     0      masked_lm_positions  2 0
    static  input_ids       [MASK]  0    [CLS]    a   [SEP]    c   [SEP]   0      mask_padding_index   1
            input_position    2    384     0      1     3      4     5    384     seq_padding_index    7
"""

from dataclasses import dataclass
from typing import Any, Callable, List, Optional

import numpy as np

from bert.data.shape import Shape
from bert.data.source import Arrays, ArraySource, Tensors

PADDING_POSITION = 384  # Whatever the sequence length is.


@dataclass(frozen=True)
class Field:
    """A field of a record: `length` values from 0 to `maximum`, and the config keys that set those two."""

    name: str
    length: int
    length_key: Optional[str]
    maximum: int
    maximum_key: Optional[str] = None
    is_float: bool = False
    padding: int = 0

    def is_valid(self, values: Any) -> Any:
        """Which values are allowed. Takes arrays and tensors alike, and is false for NaN."""
        return ((values >= 0) & (values <= self.maximum)) | ((values >= self.padding) & (values <= self.padding))

    def wrong_length(self, found: object) -> str:
        if self.length_key is None:
            return f"{self.name} has {found} values, but should have {self.length}."
        return (
            f"{self.name} has {found} values, but {self.length_key} is {self.length}. "
            f"Set {self.length_key} to the value that the records were written with."
        )

    def wrong_value(self, found: object) -> str:
        advice = f" Check {self.maximum_key} against the records." if self.maximum_key else ""
        return f"{self.name} holds {found}, but must be from 0 to {self.maximum}.{advice}"


def fields_of(shape: Shape) -> List[Field]:
    length, predictions = shape.seq_length, shape.max_predictions_per_seq
    per_token, per_prediction = (length, "seq_length"), (predictions, "max_predictions_per_seq")
    word = (shape.vocab_size - 1, "vocab_size")
    common = [
        Field("input_ids", *per_token, *word),
        Field("segment_ids", *per_token, shape.type_vocab_size - 1, "type_vocab_size"),
        Field("masked_lm_weights", *per_prediction, 1, is_float=True),
        Field("next_sentence_labels", 1, None, 1),
    ]
    if shape.static_mask:
        return common + [
            Field("input_position", *per_token, length - 1, padding=PADDING_POSITION),
            Field("mask_padding_index", 1, None, predictions),
            Field("seq_padding_index", 1, None, length),
            Field("masked_labels", *per_prediction, *word),
        ]
    return common + [
        Field("input_mask", *per_token, 1),
        Field("masked_lm_positions", *per_prediction, length - 1),
        Field("masked_lm_ids", *per_prediction, *word),
    ]


def fewest_masked(length: int, shape: Shape) -> int:
    """How many of `length` tokens must be masked for the others to fit in the static layout's L - P slots."""
    return length - (shape.seq_length - shape.max_predictions_per_seq)


def to_static(plain: Arrays) -> Arrays:
    """The same examples in the static layout. Each must have at least `fewest_masked` masked tokens."""
    weights = plain["masked_lm_weights"]
    rows, prediction = np.nonzero(weights)
    is_masked = np.zeros(plain["input_ids"].shape, bool)
    is_masked[rows, plain["masked_lm_positions"][rows, prediction]] = True
    is_other = (plain["input_mask"] > 0) & ~is_masked
    slots = np.where(is_masked, is_masked.cumsum(1, np.int32), weights.shape[1] + is_other.cumsum(1, np.int32)) - 1
    rows, positions = np.nonzero(plain["input_mask"])

    def move(values: np.ndarray, padding: int = 0) -> np.ndarray:
        moved = np.full(is_masked.shape, padding, np.int32)
        moved[rows, slots[rows, positions]] = values
        return moved

    return {
        "input_ids": move(plain["input_ids"][rows, positions]),
        "segment_ids": move(plain["segment_ids"][rows, positions]),
        "input_position": move(positions, PADDING_POSITION),
        "mask_padding_index": is_masked.sum(1, np.int32)[:, None],
        "seq_padding_index": weights.shape[1] + is_other.sum(1, np.int32)[:, None],
        "masked_labels": plain["masked_lm_ids"],
        "masked_lm_weights": weights,
        "next_sentence_labels": plain["next_sentence_labels"],
    }


def with_plain_fields(fields: Tensors) -> Tensors:
    """Give a batch in the static layout the fields of the plain one too, so that one model reads both."""
    from pipestages.tfcompat import tf

    if "input_position" not in fields:
        return fields
    labels = fields["masked_labels"]
    slot, predictions = tf.range(fields["input_ids"].shape[1]), int(labels.shape[1])
    visible = (slot < fields["seq_padding_index"]) & ((slot < fields["mask_padding_index"]) | (slot >= predictions))
    mask = tf.cast(visible, tf.int32)
    return {
        **fields,
        "input_mask": mask,
        "input_position": fields["input_position"] * mask,  # 384 may be beyond the model's table of positions.
        "masked_lm_positions": tf.zeros_like(labels) + tf.range(predictions),
        "masked_lm_ids": labels,
    }


class PretrainingArrays(ArraySource):
    """Pre-training examples in memory, in either layout."""

    def _taker(self) -> Callable[[Any], Tensors]:
        take = super()._taker()
        return lambda rows: with_plain_fields(take(rows))
