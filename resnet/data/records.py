"""ImageNet as TFRecords: `image/encoded` holds a JPEG and `image/class/label` counts from 1."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Sequence, Tuple

import numpy as np
from google.protobuf.message import DecodeError

from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.filesystem.tfrecord import record_offsets
from pipestages.errors import UserError
from pipestages.tfcompat import read_record, tf
from resnet.data.pictures import decode
from resnet.data.source import Images, Source, find_files


def open_records(data_dir: AnyPath, training: bool, classes: int) -> Source:
    prefix = "train" if training else "validation"
    paths = find_files(data_dir, [f"{prefix}-*-of-*[0-9]", f"{prefix}-*.tfrecord*"], ["imagenet-data", prefix])
    declared = re.search(r"-of-(\d+)", paths[0].name)
    if declared and int(declared.group(1)) != len(paths):
        raise UserError(
            f"{paths[0].parent} holds {len(paths)} {prefix} files, and their names say {int(declared.group(1))}. "
            f"Complete the set, or to use just these, name them {prefix}-NUMBER.tfrecord."
        )
    return Records(paths, classes)


class Records(Source):
    """A TFRecord file has no index, so this first notes where each record lies."""

    def __init__(self, paths: Sequence[AnyPath], classes: int) -> None:
        self._paths = paths
        self._classes = classes
        with ThreadPoolExecutor(16) as pool:
            self._offsets = list(pool.map(lambda path: np.fromiter(record_offsets(path), np.int64), paths))
        self._starts = np.cumsum([0] + [len(offsets) for offsets in self._offsets])
        if not len(self):
            raise UserError(f"{paths[0]} and the files beside it hold no records.")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray) -> Tuple[Images, np.ndarray]:
        images, labels = zip(*(self._example(index) for index in indices))
        return list(images), np.array(labels, np.int32)

    def _example(self, index: int) -> Tuple[Any, int]:
        shard = int(np.searchsorted(self._starts, index, side="right")) - 1
        number = index - self._starts[shard]
        origin = f"{self._paths[shard]}, record {number + 1}"
        try:
            record = read_record(str(self._paths[shard]), int(self._offsets[shard][number]))
        except (tf.errors.OpError, IndexError) as error:
            raise UserError(f"{origin} is damaged or gone: {getattr(error, 'message', error)}") from None
        encoded, label = _parse(record, origin)
        if not 1 <= label <= self._classes:
            raise UserError(f"{origin} has the label {label}, but these labels run from 1 to {self._classes}.")
        return decode(io.BytesIO(encoded), origin), label - 1


def _parse(record: bytes, origin: str) -> Tuple[bytes, int]:
    try:
        features = tf.train.Example.FromString(record).features.feature
        return features["image/encoded"].bytes_list.value[0], features["image/class/label"].int64_list.value[0]
    except (DecodeError, IndexError):
        raise UserError(f"{origin} is not a tf.train.Example with image/encoded and image/class/label.") from None
