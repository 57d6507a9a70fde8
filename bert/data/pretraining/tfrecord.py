"""TFRecord files, outside any graph. A record is: length (8 bytes), its checksum (4), data, its checksum (4).

TensorFlow's reader verifies the checksums when the data is used. This one only follows the lengths, which lets it
count a file without reading the data, and say which record is cut short.
"""

import os
import struct
from typing import IO, Iterator

from bert.data.source import Arrays
from pipestages.errors import UserError

_HEADER = struct.Struct("<QI")
_FOOTER_SIZE = 4
FRAME_SIZE = _HEADER.size + _FOOTER_SIZE
_MAX_RECORD_SIZE = 1 << 24
_TAIL_SIZE = 1 << 14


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


def read_records(path: str) -> Iterator[bytes]:
    with _open(path) as file:
        for length in _frames(file, path):
            yield file.read(length)


def count_records(path: str) -> int:
    with _open(path) as file:
        return sum(1 for _ in _frames(file, path))


def check_end(path: str) -> None:
    """Refuse a file that does not end with a whole record. For a sound file this reads only the last few kilobytes."""
    with _open(path) as file:
        file.seek(max(0, os.path.getsize(path) - _TAIL_SIZE))
        tail = file.read()
    for length in range(1, len(tail) - FRAME_SIZE + 1):
        if _HEADER.unpack_from(tail, len(tail) - FRAME_SIZE - length)[0] == length:
            return
    if not count_records(path):
        raise UserError(f"{path} is empty. Copy or write it again, or leave it out.")


def _open(path: str) -> IO[bytes]:
    try:
        return open(path, "rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _frames(file: IO[bytes], path: str) -> Iterator[int]:
    """Each record's length. The file is then at the start of the record's data."""
    size, offset, number = os.path.getsize(path), 0, 0
    while offset < size:
        number += 1
        file.seek(offset)
        header = file.read(_HEADER.size)
        length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else 0
        if length > _MAX_RECORD_SIZE:
            if number > 1:
                raise UserError(f"{path}, record {number}: the file is damaged. Copy or write it again.")
            if header.startswith(b"\x1f\x8b"):
                raise UserError(f"{path} is compressed. Unpack it with gunzip.")
            raise UserError(f"{path} is not a TFRecord file. `python -m bert.data pretraining` makes one from text.")
        offset += FRAME_SIZE + length
        if offset > size:
            raise UserError(f"{path}, record {number}: the file is truncated. Copy or write it again.")
        yield length
