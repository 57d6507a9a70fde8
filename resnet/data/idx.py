"""The IDX files of MNIST and Fashion-MNIST, plain or gzipped."""

import functools
import gzip
import operator
import struct
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from pipestages.errors import UserError
from resnet.data.source import Arrays, Source, find_files

MAX_BYTES = 2**32
_UNSIGNED_BYTES = b"\0\0\x08"


def open_idx(data_dir: Path, training: bool, classes: int) -> Source:
    prefix = "train" if training else "t10k"
    images, labels = _find(data_dir, f"{prefix}-images", 3), _find(data_dir, f"{prefix}-labels", 1)
    return Arrays(read_idx(images, 3)[..., None], read_idx(labels, 1), classes, labels)


def read_idx(path: Path, rank: int) -> np.ndarray:
    """The array of unsigned bytes in an IDX file."""
    try:
        with open(path, "rb") as file:
            # Browsers unpack a download and keep its name, so only the content says whether it is gzipped.
            stream: Any = gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115
            return _parse(stream, rank, path)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _parse(file: IO[bytes], rank: int, path: Path) -> np.ndarray:
    header = file.read(4 + 4 * rank)
    if header[:4] != _UNSIGNED_BYTES + bytes([rank]) or len(header) < 4 + 4 * rank:
        raise UserError(f"{path} is not an IDX file of unsigned bytes in {rank} dimensions.")
    shape = struct.unpack(f">{rank}I", header[4:])
    size = functools.reduce(operator.mul, shape)
    if not 0 < size <= MAX_BYTES:
        raise UserError(f"{path} declares {size:,} bytes of data; an IDX file may hold from 1 to {MAX_BYTES:,}.")
    data = file.read(size + 1)
    if len(data) != size:
        held = "more" if len(data) > size else f"{len(data):,}"
        raise UserError(f"{path} declares {size:,} bytes of data but holds {held}. Download it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _find(data_dir: Path, stem: str, rank: int) -> Path:
    names = [f"{stem}{joint}idx{rank}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    return find_files(data_dir, names, subfolders=["raw"])[0]
