"""Pre-training examples from TFRecord files, in either layout."""

import functools
import itertools
from typing import TYPE_CHECKING, Any, Optional, Tuple

import numpy as np

from bert.data.paths import Patterns, find_files
from bert.data.pretraining.layouts import fields_of
from bert.data.shape import Shape
from bert.data.source import Arrays, Source
from pipestages.base.filesystem import tfrecord
from pipestages.errors import UserError

if TYPE_CHECKING:
    from pipestages.tfcompat import tf

_CHECKED_AT_ONCE = 500  # Records checked before the run starts, shared among the files. The rest are as they are read.


def pretraining_records(patterns: Patterns, shape: Shape) -> Source:
    """A source of pre-training examples from TFRecord files.

    Args:
        patterns: the files: comma-separated globs, or a list; a folder means its records.
        shape: the sizes and the layout that the records must have.
    """
    return _RecordSource(patterns, shape)


def write_examples(path: str, examples: Arrays) -> None:
    """Write each row as a `tf.train.Example`."""
    from pipestages.tfcompat import tf

    try:
        with tf.io.TFRecordWriter(path) as writer:
            for rows in zip(*examples.values()):
                example = tf.train.Example()
                for name, row in zip(examples, rows):
                    feature = example.features.feature[name]
                    (feature.float_list if row.dtype.kind == "f" else feature.int64_list).value.extend(row.tolist())
                writer.write(example.SerializeToString(deterministic=True))
    except tf.errors.OpError as error:
        raise UserError(f"Cannot write {path}: {error.message}") from None


class _RecordSource(Source):
    def __init__(self, patterns: Patterns, shape: Shape) -> None:
        shape.check_pretraining()
        self._files, self._shape = find_files(patterns, "*.tfrecord*"), shape
        self._count = functools.lru_cache(maxsize=None)(tfrecord.count_records)
        for file in self._files:
            records = itertools.islice(tfrecord.read_records(file), max(1, _CHECKED_AT_ONCE // len(self._files)))
            for number, record in enumerate(records, 1):
                problem = _problem_with(record, shape)
                if problem:
                    raise UserError(f"{file}, record {number}: {problem}")
            tfrecord.check_end(file)

    def __len__(self) -> int:
        return sum(map(self._count, self._files))

    def train_data(self, micro_batch_size: int, seed: int = 0, start: int = 0) -> "tf.data.Dataset":
        return self._stream().shuffled(micro_batch_size, seed, *self._locate(start * micro_batch_size))

    def _blocks(self) -> "tf.data.Dataset":
        return self._stream().in_order()

    def _stream(self) -> Any:
        from bert.data.pretraining.record_stream import RecordStream

        return RecordStream(self._files, fields_of(self._shape))

    def _locate(self, position: int) -> Tuple[int, int]:
        """The epoch that holds example number `position`, and its place there. Counts no more files than it must."""
        if position == 0 or any(total > position for total in itertools.accumulate(map(self._count, self._files))):
            return 0, position
        return divmod(position, len(self))


def _problem_with(record: bytes, shape: Shape) -> Optional[str]:
    from google.protobuf.message import DecodeError

    from pipestages.tfcompat import tf

    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        return "this is not a tf.train.Example; the file may be damaged."
    if shape.static_mask and "masked_lm_positions" in features and "input_position" not in features:
        return "the records have the plain layout, but static_mask is true. Set it to false."
    if not shape.static_mask and "input_position" in features and "masked_lm_positions" not in features:
        return "the records have the static-mask layout, but static_mask is false. Set it to true."
    for field in fields_of(shape):
        if field.name not in features:
            return f"pre-training needs the field {field.name}, but the record has only {sorted(features)}."
        kind, found = "float_list" if field.is_float else "int64_list", features[field.name].WhichOneof("kind")
        if found not in (kind, None):
            return f"{field.name} is stored as {found}, but should be {kind}."
        values = np.array(getattr(features[field.name], kind).value[:])
        if len(values) != field.length:
            return field.wrong_length(len(values))
        if not field.is_valid(values).all():
            return field.wrong_value(values[~field.is_valid(values)][0])
    return None
