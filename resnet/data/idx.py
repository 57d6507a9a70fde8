"""The IDX files of MNIST and Fashion-MNIST, plain or gzipped."""

import functools
import gzip
import operator
import struct
import zlib
from typing import IO, Any

import numpy as np

from pipestages.base.filesystem.paths import AnyPath
from pipestages.errors import UserError
from resnet.data.source import MAX_BYTES, Arrays, Source, find_files

_UNSIGNED_BYTES = b"\0\0\x08"


def open_idx(data_dir: AnyPath, training: bool, classes: int, name: str = "MNIST") -> Source:
    """`name` is the folder in which torchvision keeps the data set."""
    prefix = "train" if training else "t10k"
    images, labels = _find(data_dir, f"{prefix}-images", 3, name), _find(data_dir, f"{prefix}-labels", 1, name)
    return Arrays(read_idx(images, 3)[..., None], read_idx(labels, 1), classes, labels)


def read_idx(path: AnyPath, rank: int) -> np.ndarray:
    """The array of unsigned bytes in an IDX file."""
    try:
        with path.open("rb") as file:
            # Browsers unpack a download and keep its name, so only the content says whether it is gzipped.
            is_packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            stream: Any = gzip.GzipFile(fileobj=file, mode="rb") if is_packed else file
            return _parse(stream, rank, path)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _parse(file: IO[bytes], rank: int, path: AnyPath) -> np.ndarray:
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


def _find(data_dir: AnyPath, stem: str, rank: int, name: str) -> AnyPath:
    names = [f"{stem}{joint}idx{rank}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    # Some archivers unpack each file into a folder of its own name.
    return find_files(data_dir, names, subfolders=["raw", f"{name}/raw", names[0]])[0]
