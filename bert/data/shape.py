"""What a model accepts as input."""

from dataclasses import dataclass

from pipestages.errors import UserError

SPECIAL_SLOTS = 3  # [CLS] A [SEP] B [SEP]


@dataclass(frozen=True)
class Shape:
    """The sizes that examples must fit. Each field is the config key of the same name.

    Attributes:
        seq_length: tokens in an example.
        vocab_size: rows of the word table; every id is below it.
        max_predictions_per_seq: the most masked tokens in a pre-training example.
        static_mask: pre-training examples have Graphcore's layout, with the masked tokens first.
        type_vocab_size: rows of the segment table.
        max_position_embeddings: rows of the position table.
    """

    seq_length: int = 128
    vocab_size: int = 30522
    max_predictions_per_seq: int = 20
    static_mask: bool = False
    type_vocab_size: int = 2
    max_position_embeddings: int = 512

    def __post_init__(self) -> None:
        if self.seq_length < SPECIAL_SLOTS + 2:
            raise UserError(f"seq_length is {self.seq_length}, but [CLS] A [SEP] B [SEP] takes at least 5 tokens.")
        if self.seq_length > self.max_position_embeddings:
            raise UserError(
                f"seq_length is {self.seq_length}, but max_position_embeddings is only {self.max_position_embeddings}."
            )

    def check_pretraining(self) -> None:
        """Refuse a `max_predictions_per_seq` that does not fit. Fine-tuning configs carry any value, and skip this."""
        most = self.seq_length - SPECIAL_SLOTS
        if not 1 <= self.max_predictions_per_seq <= most:
            raise UserError(
                f"max_predictions_per_seq is {self.max_predictions_per_seq}; "
                f"with a seq_length of {self.seq_length} it must be from 1 to {most}."
            )

    def check_pairs(self) -> None:
        """Refuse a `type_vocab_size` that cannot tell two segments apart."""
        if self.type_vocab_size < 2:
            raise UserError(f"This data has two segments, but type_vocab_size is {self.type_vocab_size}. Set it to 2.")
