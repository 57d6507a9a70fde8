"""TFRecord files, outside any graph. A record is: length (8 bytes), its checksum (4), data, its checksum (4).

TensorFlow's reader verifies the checksums when the data is used. This one only follows the lengths, which lets it
count a file without reading the data, and say which record is cut short.
"""

import os
import struct
from typing import IO, Iterator

from pipestages.base.filesystem.files import open_bytes
from pipestages.base.filesystem.paths import PathLike
from pipestages.errors import UserError

_HEADER = struct.Struct("<QI")
_FOOTER_SIZE = 4
FRAME_SIZE = _HEADER.size + _FOOTER_SIZE
_MAX_RECORD_SIZE = 1 << 28  # A greater length is taken for damage.
_TAIL_SIZE = 1 << 14


def read_records(path: PathLike) -> Iterator[bytes]:
    with open_bytes(path) as file:
        for length in _frames(file, path):
            yield file.read(length)


def record_offsets(path: PathLike) -> Iterator[int]:
    """Where each record begins."""
    with open_bytes(path) as file:
        for _ in _frames(file, path):
            yield file.tell() - _HEADER.size


def count_records(path: PathLike) -> int:
    return sum(1 for _ in record_offsets(path))


def check_end(path: PathLike) -> None:
    """Refuse a file that does not end with a whole record. For a sound file this reads only the last few kilobytes."""
    with open_bytes(path) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_SIZE))
        tail = file.read()
    for length in range(1, len(tail) - FRAME_SIZE + 1):
        if _HEADER.unpack_from(tail, len(tail) - FRAME_SIZE - length)[0] == length:
            return
    if not count_records(path):
        raise UserError(f"{path} is empty. Copy or write it again, or leave it out.")


def _frames(file: IO[bytes], path: PathLike) -> Iterator[int]:
    """Each record's length. The file is then at the start of the record's data."""
    size, offset, number = file.seek(0, os.SEEK_END), 0, 0
    while offset < size:
        number += 1
        file.seek(offset)
        header = file.read(_HEADER.size)
        length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else 0
        offset += FRAME_SIZE + length
        if length > _MAX_RECORD_SIZE or offset > size:
            if number == 1 and header.startswith(b"\x1f\x8b\x08"):
                raise UserError(f"{path} is compressed. Unpack it with gunzip.")
            if number == 1 and length > _MAX_RECORD_SIZE:
                raise UserError(f"{path} is not a TFRecord file.")
            fault = "damaged" if length > _MAX_RECORD_SIZE else "truncated"
            raise UserError(f"{path}, record {number}: the file is {fault}. Copy or write it again.")
        yield length
