"""The binary versions of CIFAR-10 and CIFAR-100. The Python versions are pickles, which are never read."""

from pathlib import Path
from typing import Sequence

import numpy as np

from pipestages.base.files import open_bytes
from pipestages.errors import UserError
from resnet.data.source import Arrays, Source, find_files

_PIXELS = 3 * 32 * 32


def open_cifar10(data_dir: Path, training: bool, classes: int) -> Source:
    names = [f"data_batch_{number}.bin" for number in range(1, 6)] if training else ["test_batch.bin"]
    subfolders = ["cifar-10-batches-bin", "cifar-10/cifar-10-batches-bin"]
    folder = find_files(data_dir, names[:1], subfolders)[0].parent
    return _read([folder / name for name in names], 1, classes)


def open_cifar100(data_dir: Path, training: bool, classes: int) -> Source:
    subfolders = ["cifar-100-binary", "cifar-100/cifar-100-binary"]
    return _read(find_files(data_dir, ["train.bin" if training else "test.bin"], subfolders), 2, classes)


def _read(paths: Sequence[Path], label_bytes: int, classes: int) -> Source:
    records = np.concatenate([_records(path, label_bytes + _PIXELS) for path in paths])
    images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    # CIFAR-100's first byte is the coarse label.
    return Arrays(np.ascontiguousarray(images), records[:, label_bytes - 1], classes, paths[0].parent)


def _records(path: Path, size: int) -> np.ndarray:
    with open_bytes(path) as file:
        data = np.frombuffer(file.read(), np.uint8)
    if not data.size or data.size % size:
        raise UserError(
            f"{path} has {data.size:,} bytes, which is not a whole number of {size}-byte records. "
            "Download the binary version again."
        )
    return data.reshape(-1, size)
