"""Data sets as the run loop takes them."""

import abc
from typing import TYPE_CHECKING, Any, Callable, Dict, Mapping, Optional, Sequence

import numpy as np

from bert.data.shape import SPECIAL_SLOTS, Shape
from bert.data.tokenizer import Tokenizer
from pipestages.errors import UserError
from pipestages.run import Examples

if TYPE_CHECKING:
    from pipestages.tfcompat import tf

Arrays = Dict[str, np.ndarray]
Tensors = Dict[str, Any]

BLOCK = 256  # Examples that are assembled together, to spread the cost of each op.
_MAX_BYTES = 1 << 30  # The arrays become constants, and a graph holds at most 2 GB.


def graph_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep AutoGraph from rewriting a dataset's function: that takes longer than all the rest of building it."""
    from pipestages.tfcompat import tf

    return tf.autograph.experimental.do_not_convert(function)


class Source(abc.ABC):
    """A data set of examples, each a dict of fields with fixed shapes. It runs no Python, so any worker can read it."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abc.abstractmethod
    def train_data(self, micro_batch_size: int, seed: int = 0, start: int = 0) -> "tf.data.Dataset":
        """An endless `tf.data.Dataset` of micro-batches, in a new order every epoch.

        Args:
            micro_batch_size: examples in a micro-batch.
            seed: fixes the order.
            start: how many micro-batches to leave out at the beginning, to resume a run.
        """

    @abc.abstractmethod
    def _blocks(self) -> "tf.data.Dataset":
        """A dataset of all the examples in order, a block at a time."""

    def examples(self) -> Examples:
        """Every example once, in order."""
        return Examples(self._blocks().unbatch(), len(self))

    def arrays(self) -> Arrays:
        """Every example in order, as one array for each field. This runs a session of its own."""
        from pipestages.tfcompat import tf

        blocks = []
        with tf.Graph().as_default(), tf.Session() as session:
            block = tf.data.make_one_shot_iterator(self._blocks()).get_next()
            while True:
                try:
                    blocks.append(session.run(block))
                except tf.errors.OutOfRangeError:
                    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


class ArraySource(Source):
    """Examples in memory: `columns` has an array for each field, with a row for each example."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns = dict(columns)
        _check_size(sum(column.nbytes for column in columns.values()))

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def train_data(self, micro_batch_size: int, seed: int = 0, start: int = 0) -> "tf.data.Dataset":
        from pipestages.run.data import shuffled_indices

        take = self._taker()
        indices = shuffled_indices(len(self), micro_batch_size, seed, start)
        return indices.map(graph_function(lambda rows, key: take(rows)))

    def _blocks(self) -> "tf.data.Dataset":
        from pipestages.tfcompat import tf

        return tf.data.Dataset.range(len(self)).batch(BLOCK).map(graph_function(self._taker()))

    def _taker(self) -> Callable[[Any], Tensors]:
        """A function from row numbers to examples. Its constants are made outside it, so that they are not copied."""
        from pipestages.tfcompat import tf

        columns = {name: tf.constant(column) for name, column in self._columns.items()}
        return lambda rows: {name: tf.gather(column, rows) for name, column in columns.items()}


class PairSource(ArraySource):
    """Examples of the form `[CLS] A [SEP] B [SEP]`, or `[CLS] A [SEP]`, laid out and padded as they are read.

    Only the tokens are kept, once however many examples share them, which is a small part of the padded size.

    Args:
        texts: the ids of each text.
        first, second: for each example, (the number of a text, its first token, how many tokens). They must fit.
        columns: the other fields.
    """

    def __init__(
        self,
        texts: Sequence[np.ndarray],
        first: np.ndarray,
        second: Optional[np.ndarray],
        columns: Mapping[str, np.ndarray],
        tokenizer: Tokenizer,
        shape: Shape,
    ) -> None:
        tokenizer.check_fits(shape)
        self._second_segment = 0 if second is None else tokenizer.second_segment(shape)
        head = np.array([tokenizer.pad_id, tokenizer.cls_id, tokenizer.sep_id], np.int32)
        self._tokens = np.concatenate([head, *texts])
        self._seq_length = shape.seq_length
        _check_size(self._tokens.nbytes)

        starts = np.cumsum([len(head)] + [len(text) for text in texts])
        spans = np.zeros((len(first), 5), np.int32)
        spans[:, 0], spans[:, 1], spans[:, 4] = starts[first[:, 0]] + first[:, 1], first[:, 2], first[:, 2] + 2
        if second is not None:
            spans[:, 2], spans[:, 3] = starts[second[:, 0]] + second[:, 1], second[:, 2]
            spans[:, 4] = first[:, 2] + second[:, 2] + SPECIAL_SLOTS
        super().__init__({**columns, "spans": spans})

    def _taker(self) -> Callable[[Any], Tensors]:
        from pipestages.tfcompat import tf

        take_columns, tokens = super()._taker(), tf.constant(self._tokens)

        def take(rows: Any) -> Tensors:
            fields = take_columns(rows)
            a_start, a_length, b_start, b_length, length = tf.split(fields.pop("spans"), 5, axis=1)
            slot = tf.range(self._seq_length)[None]

            def within(start: Any, count: Any) -> Any:
                return tf.cast((slot >= start) & (slot < start + count), tf.int32)

            used, b_slot = within(0, length), a_length + 2
            in_a, in_b, is_cls = within(1, a_length), within(b_slot, b_length), within(0, 1)
            is_sep = used - in_a - in_b - is_cls
            # The first three tokens are padding, [CLS] and [SEP].
            place = is_cls + 2 * is_sep + in_a * (a_start + slot - 1) + in_b * (b_start + slot - b_slot)
            segment_ids = within(b_slot, length - b_slot) * self._second_segment
            return {**fields, "input_ids": tf.gather(tokens, place), "input_mask": used, "segment_ids": segment_ids}

        return take


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise UserError(f"The examples take {size:,} bytes, and the limit for data held in memory is {_MAX_BYTES:,}.")
