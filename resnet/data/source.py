"""What every reader returns: labelled images that can be read in any order."""

import abc
import fnmatch
from typing import Any, Iterable, List, Sequence, Tuple

import numpy as np

from pipestages.base.filesystem.listing import listed
from pipestages.base.filesystem.paths import AnyPath
from pipestages.errors import UserError

MAX_BYTES = 2**32  # Of a file whose images are held in memory.
Images = Any  # A uint8 array [n, height, width, channels], or a list of Pillow images.


class MissingData(UserError):
    """The data is not there at all, as opposed to damaged."""


class Source(abc.ABC):
    """Random access is what lets a run shuffle the whole set and resume anywhere at no cost."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> Tuple[Images, np.ndarray]:
        """These examples' images, and their labels as int32. May be called from several threads at once."""


class Arrays(Source):
    """Images in memory. `origin` names the labels' file in messages."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, classes: int, origin: object) -> None:
        if len(images) != len(labels) or not len(labels):
            raise UserError(f"{origin} has {len(labels):,} labels for {len(images):,} images.")
        worst = int(np.argmax(labels))
        if labels[worst] >= classes:
            raise UserError(
                f"{origin}: example {worst + 1:,} has the label {labels[worst]}, but num_classes is {classes}. "
                "Check dataset and num_classes."
            )
        self._images = images
        self._labels = labels.astype(np.int32)

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, indices: np.ndarray) -> Tuple[Images, np.ndarray]:
        return self._images[indices], self._labels[indices]


def find_files(data_dir: AnyPath, patterns: Sequence[str], subfolders: Iterable[str] = ()) -> List[AnyPath]:
    """The files that match any pattern, in the patterns' order, from `data_dir` or else a usual subfolder."""
    for folder in (data_dir, *(data_dir / name for name in subfolders)):
        entries = listed(folder) if folder.is_dir() else []
        matches = (path for pattern in patterns for path in entries if fnmatch.fnmatchcase(path.name.lower(), pattern))
        files = [path for path in dict.fromkeys(matches) if path.is_file()]
        if files:
            return files
    problem = f"holds no {patterns[0]}" if data_dir.is_dir() else "is not a folder"
    raise MissingData(f"data_dir is {data_dir}, which {problem}. Point it at the data, or set generated_data=true.")
