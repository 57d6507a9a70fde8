"""Run-length encoding of a table's rows, so that its size does not grow with the count."""

from typing import List, Tuple

import numpy as np

from pipestages.tfcompat import tf


def compress(rows: np.ndarray, longest_period: int) -> List[np.ndarray]:
    """Return the rows to keep, and for each block its first kept row, period, and first and end place in `rows`."""
    blocks = _blocks(np.unique(rows, axis=0, return_inverse=True)[1].reshape(-1), 0, longest_period)
    periods, starts, ends = np.array(blocks).T
    kept = np.concatenate([rows[start : start + period] for period, start, _ in blocks])
    return [kept, np.array([np.cumsum(periods) - periods, periods, starts, ends], np.int32)]


def expand(kept: tf.Tensor, blocks: tf.Tensor) -> tf.Tensor:
    """The rows that `compress` was given."""
    blocks = tf.reshape(blocks, [4, -1])
    places = tf.range(blocks[-1, -1])
    first, period, start, _ = tf.unstack(tf.gather(blocks, tf.searchsorted(blocks[-1], places, side="right"), axis=1))
    return tf.gather(kept, first + (places - start) % period)


def _blocks(labels: np.ndarray, offset: int, longest_period: int) -> List[Tuple[int, int, int]]:
    """Take out the run of repeats that saves most, then do the same on either side of it."""
    periods = range(1, min(longest_period, len(labels) // 2) + 1)
    saved, period, start = max((_longest_repeat(labels, one) for one in periods), default=(0, 0, 0))
    if saved < max(len(labels) // 16, 2):  # which also bounds the depth, for an irregular schedule of the user's
        return [(len(labels), offset, offset + len(labels))] if len(labels) else []
    end = start + period + saved
    before, after = _blocks(labels[:start], offset, longest_period), _blocks(labels[end:], offset + end, longest_period)
    return before + [(period, offset + start, offset + end)] + after


def _longest_repeat(labels: np.ndarray, period: int) -> Tuple[int, int, int]:
    """The most labels in a row that equal the one `period` before them; the period; and where the pattern starts."""
    breaks = np.flatnonzero(np.concatenate([[True], labels[period:] != labels[:-period], [True]]))
    longest = int(np.argmax(np.diff(breaks)))
    return int(breaks[longest + 1] - breaks[longest] - 1), period, int(breaks[longest])
