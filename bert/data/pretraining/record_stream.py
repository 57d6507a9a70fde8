"""The tf.data graph that reads, shuffles, parses and checks records.

Every record travels with the number of its file and its own number, so that a failed check can name both. Parsing
comes last, so neither the records that a resumed run skips nor those of another worker are parsed.
"""

import zlib
from typing import Any, List, NamedTuple, Sequence, Tuple

from bert.data.pretraining.layouts import Field, with_plain_fields
from bert.data.source import BLOCK, Tensors, graph_function
from pipestages.base.filesystem.paths import as_path
from pipestages.base.filesystem.tfrecord import FRAME_SIZE, read_records
from pipestages.cluster.recipes import with_recipe
from pipestages.tfcompat import tf

_OPEN_FILES = 16
_SHUFFLE_WINDOW = 16384
_READ_BUFFER = 1 << 18
_ENDLESS = 2**62
_FOUND = "\0"  # Marks where a message takes the value that was found.
_DAMAGED = "the file is damaged or truncated, or cannot be read. Copy or write it again."


class _Check(NamedTuple):
    """A message, and for each record of a block whether it failed and what was found."""

    message: str
    failed: Any
    found: Any


class RecordFiles:
    """One host's copy of the files."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths, self.sizes = list(paths), [as_path(path).stat().st_size for path in paths]

    def fingerprint(self) -> str:
        return repr([self.sizes, [zlib.crc32(next(read_records(path))) for path in self.paths]])


class RecordStream:
    """Datasets over `files`, whose records have these fields."""

    def __init__(self, files: Sequence[str], fields: Sequence[Field]) -> None:
        self._count, self._fields, self._copy = len(files), fields, RecordFiles(files)
        self._files, self._sizes = tf.constant(files), tf.constant(self._copy.sizes, tf.int64)

    def in_order(self) -> Any:
        """Blocks of examples."""
        blocks = tf.data.Dataset.range(self._count).flat_map(graph_function(self._read))
        return self._for_any_worker(blocks.map(graph_function(self._parse)))

    def shuffled(self, micro_batch_size: int, seed: int, first_epoch: int, skip: int) -> Any:
        """Endless micro-batches, from `skip` examples into `first_epoch`.

        Each epoch takes the files in a new order, several at a time, and shuffles within a window. The draws are
        stateless, so the order depends on the seed and the epoch alone.
        """

        def epoch_records(epoch: Any) -> Any:
            def order(count: Any, window: Any) -> Any:
                key = tf.stack([tf.constant(seed, tf.int64), epoch * 2**32 + window])
                return tf.math.top_k(tf.random.stateless_uniform([count], key, 0, 2**31 - 1, tf.int32), count).indices

            def shuffle(window: Any, records: Tuple[Any, ...]) -> Tuple[Any, ...]:
                places = order(tf.size(records[0]), window + 1)
                return tuple(tf.gather(part, places) for part in records)

            files = tf.data.Dataset.from_tensor_slices(tf.cast(order(self._count, 0), tf.int64))
            records = files.interleave(graph_function(lambda file: self._read(file).unbatch()), _OPEN_FILES)
            return records.batch(_SHUFFLE_WINDOW).enumerate().map(graph_function(shuffle)).unbatch()

        def micro_batch(*records: Any) -> Tensors:
            fields = self._parse(*records)
            return {name: tf.reshape(rows, [micro_batch_size, rows.shape[1]]) for name, rows in fields.items()}

        records = tf.data.Dataset.range(first_epoch, _ENDLESS).flat_map(graph_function(epoch_records)).skip(skip)
        return self._for_any_worker(records.batch(micro_batch_size).map(graph_function(micro_batch)))

    def _for_any_worker(self, dataset: Any) -> Any:
        return with_recipe(dataset, self._copy, RecordFiles, self._copy.paths)

    def _read(self, file: Any) -> Any:
        """Blocks of (records, their file's number, their own numbers).

        TensorFlow's error for a damaged record names neither the file nor the record. So it is ignored, which ends
        the file early; an empty block then marks the end, where the bytes read must add up to the file's size.
        """

        def number(state: Tuple[Any, Any], records: Any) -> Any:
            count, size = state
            here = tf.size(records, out_type=tf.int64)
            failed = tf.equal(here, 0) & tf.not_equal(size, self._sizes[file])
            with tf.control_dependencies([self._refuse(failed, file, count + 1, _DAMAGED)]):
                numbers = count + 1 + tf.range(here)
            size += tf.reduce_sum(tf.cast(tf.strings.length(records), tf.int64) + FRAME_SIZE)
            return (count + here, size), (records, tf.fill([here], file), numbers)

        records = tf.data.TFRecordDataset(self._files[file], buffer_size=_READ_BUFFER)
        blocks = records.apply(tf.data.experimental.ignore_errors()).batch(BLOCK)
        blocks = blocks.concatenate(tf.data.Dataset.from_tensors(tf.zeros([0], tf.string)))
        zero = tf.constant(0, tf.int64)
        numbered = blocks.apply(tf.data.experimental.scan((zero, zero), graph_function(number)))
        return numbered.filter(graph_function(lambda records, files, numbers: tf.size(numbers) > 0))

    def _parse(self, records: Any, files: Any, numbers: Any) -> Tensors:
        # Parsed as if of any length, because the parser's own error for a wrong length does not name the record.
        kinds = {field.name: tf.io.VarLenFeature(tf.float32 if field.is_float else tf.int64) for field in self._fields}
        parsed, count = tf.io.parse_example(records, kinds), tf.size(records)
        checks = []
        for field in self._fields:
            rows = parsed[field.name].indices[:, 0]
            lengths = tf.unsorted_segment_sum(tf.ones_like(rows), rows, count)
            checks.append(_Check(field.wrong_length(_FOUND), tf.not_equal(lengths, field.length), lengths))
        with tf.control_dependencies([self._refuse_first(checks, files, numbers)]):
            dense = {field.name: tf.reshape(parsed[field.name].values, [-1, field.length]) for field in self._fields}

        checks = []
        for field in self._fields:
            wrong = ~field.is_valid(dense[field.name])
            place = tf.argmax(tf.cast(wrong, tf.int32), axis=1, output_type=tf.int32)
            found = tf.gather_nd(dense[field.name], tf.stack([tf.range(count), place], axis=1))
            checks.append(_Check(field.wrong_value(_FOUND), tf.reduce_any(wrong, axis=1), found))
        with tf.control_dependencies([self._refuse_first(checks, files, numbers)]):
            checked = {
                field.name: tf.identity(dense[field.name]) if field.is_float else tf.cast(dense[field.name], tf.int32)
                for field in self._fields
            }
        return with_plain_fields(checked)

    def _refuse_first(self, checks: List[_Check], files: Any, numbers: Any) -> Any:
        failed = tf.stack([check.failed for check in checks], axis=1)
        first = tf.concat([tf.where_v2(failed), [[0, 0]]], axis=0)[0]
        found = tf.gather_nd(tf.stack([tf.cast(check.found, tf.float64) for check in checks], axis=1), first)
        before, after = tf.unstack(tf.constant([check.message.split(_FOUND) for check in checks])[first[1]])
        message = tf.strings.join([before, tf.as_string(found, precision=10, shortest=True), after])
        return self._refuse(tf.reduce_any(failed), files[first[0]], numbers[first[0]], message)

    def _refuse(self, failed: Any, file: Any, number: Any, message: Any) -> Any:
        text = tf.strings.join(["Bad data: ", self._files[file], ", record ", tf.as_string(number), ": ", message])
        return tf.raw_ops.Assert(condition=~failed, data=[text])
