"""Image files: a folder per class to train on, and loose files to label."""

import glob
import os
from pathlib import Path
from typing import List, Optional, Sequence, Tuple

import numpy as np

from pipestages.base.files import open_bytes
from pipestages.errors import UserError, suggest
from resnet.data.pictures import SUFFIXES, decode
from resnet.data.source import Images, MissingData, Source

_EVALUATION_FOLDERS = ("val", "validation", "valid", "test")


class Files(Source):
    def __init__(self, paths: Sequence[str], labels: Sequence[int]) -> None:
        self.paths = paths
        self._labels = np.array(labels, np.int32)

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, indices: np.ndarray) -> Tuple[Images, np.ndarray]:
        return [_picture(self.paths[index]) for index in indices], self._labels[indices]


def class_names(data_dir: Path) -> List[str]:
    """The names of the training folder's subfolders, sorted."""
    folder = _split_folder(data_dir, training=True) or data_dir
    names = _subfolders(folder)
    if len(names) < 2:
        raise MissingData(
            f"dataset: folder needs a subfolder for each of two or more classes, but {folder} has {len(names)}. "
            "Check data_dir; without the data, set class_names or num_classes."
        )
    return names


def open_folders(data_dir: Path, training: bool, names: Sequence[str]) -> Optional[Source]:
    """The images in data_dir/train/CLASS or data_dir/CLASS; for evaluation those in data_dir/val/CLASS, if any."""
    folder = _split_folder(data_dir, training)
    if folder is None:
        return None
    paths: List[str] = []
    labels: List[int] = []
    for name in _subfolders(folder):
        if name not in names:
            raise UserError(f"{folder / name} is not one of the {len(names)} classes.{suggest(name, names)}")
        found = _images_under(folder / name)
        if training and not found:
            raise UserError(f"{folder / name} holds no images ({', '.join(SUFFIXES)}). Fill it or remove it.")
        paths += found
        labels += [names.index(name)] * len(found)
    if not paths:
        raise MissingData(f"{folder} holds no folders of images, one for each class. Check data_dir.")
    return Files(paths, labels)


def open_files(patterns: Sequence[str]) -> Files:
    """The images that files, folders and glob patterns name, in the order given. Their labels are all 0."""
    paths: List[str] = []
    for pattern in patterns:
        if os.path.isfile(pattern):
            found = [pattern]
        elif os.path.isdir(pattern):
            found = _images_under(Path(pattern))
        else:
            found = sorted(path for path in glob.glob(pattern, recursive=True) if _is_image(os.path.basename(path)))
        if not found:
            raise UserError(f"predict_file names {pattern}, where there is no image ({', '.join(SUFFIXES)}).")
        paths += found
    return Files(paths, [0] * len(paths))


def _picture(path: str) -> Images:
    with open_bytes(path) as file:
        return decode(file, path)


def _split_folder(data_dir: Path, training: bool) -> Optional[Path]:
    present = {name.lower(): data_dir / name for name in _subfolders(data_dir)}
    others = [present[name] for name in _EVALUATION_FOLDERS if name in present]
    if "train" not in present or not _subfolders(present["train"]):  # A class may be called train.
        return data_dir if training else None
    return present["train"] if training else next(iter(others), None)


def _subfolders(folder: Path) -> List[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_dir() and _is_visible(path.name))
    except OSError as error:
        raise MissingData(f"Cannot read {folder}: {error.strerror}. Check data_dir.") from None


def _images_under(folder: Path) -> List[str]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    paths = []
    for parent, subfolders, names in os.walk(folder, onerror=refuse):
        subfolders[:] = filter(_is_visible, subfolders)
        paths += [os.path.join(parent, name) for name in names if _is_image(name)]
    return sorted(paths)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _is_image(name: str) -> bool:
    return _is_visible(name) and name.lower().endswith(SUFFIXES)
