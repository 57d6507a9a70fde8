"""The binary versions of CIFAR-10 and CIFAR-100. The Python versions are pickles, which are never read."""

import os
from typing import Sequence

import numpy as np

from pipestages.base.filesystem.files import open_bytes
from pipestages.base.filesystem.paths import AnyPath
from pipestages.errors import UserError
from resnet.data.source import MAX_BYTES, Arrays, Source, find_files

_PIXELS = 3 * 32 * 32
_TURNED_AT_ONCE = 1024


def open_cifar10(data_dir: AnyPath, training: bool, classes: int) -> Source:
    names = [f"data_batch_{number}.bin" for number in range(1, 6)] if training else ["test_batch.bin"]
    subfolders = ["cifar-10-batches-bin", "cifar-10/cifar-10-batches-bin"]
    folder = find_files(data_dir, names[:1], subfolders)[0].parent
    return _read([folder / name for name in names], 1, classes)


def open_cifar100(data_dir: AnyPath, training: bool, classes: int) -> Source:
    subfolders = ["cifar-100-binary", "cifar-100/cifar-100-binary"]
    return _read(find_files(data_dir, ["train.bin" if training else "test.bin"], subfolders), 2, classes)


def _read(paths: Sequence[AnyPath], label_bytes: int, classes: int) -> Source:
    size = label_bytes + _PIXELS
    ends = np.cumsum([_count(path, size) for path in paths])
    records = np.empty((ends[-1], size), np.uint8)
    for path, part in zip(paths, np.split(records, ends[:-1])):
        with open_bytes(path) as file:
            part[...] = np.frombuffer(file.read(), np.uint8).reshape(part.shape)
    images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    for start in range(0, len(records), _TURNED_AT_ONCE):  # In place, from planes of one colour to pixels.
        rows = slice(start, start + _TURNED_AT_ONCE)
        records[rows, label_bytes:] = images[rows].reshape(-1, _PIXELS)
    # CIFAR-100's first byte is the coarse label.
    pixels = records[:, label_bytes:].reshape(-1, 32, 32, 3)
    return Arrays(pixels, records[:, label_bytes - 1], classes, paths[0].parent)


def _count(path: AnyPath, size: int) -> int:
    with open_bytes(path) as file:
        length = file.seek(0, os.SEEK_END)
    if length > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    if not length or length % size:
        raise UserError(
            f"{path} has {length:,} bytes, which is not a whole number of {size}-byte records. "
            "Download the binary version again."
        )
    return length // size
