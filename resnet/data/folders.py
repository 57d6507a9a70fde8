"""Image files: a folder per class to train on, and loose files to label."""

import re
import unicodedata
from typing import Dict, List, Optional, Sequence, Set, Tuple

import numpy as np

from pipestages.base.filesystem.files import open_bytes
from pipestages.base.filesystem.listing import listed, report_left_out, visible
from pipestages.base.filesystem.paths import AnyPath, as_path, matching
from pipestages.errors import UserError, suggest
from resnet.data.pictures import SUFFIXES, decode
from resnet.data.source import Images, MissingData, Source

_TRAINING = ("train", "training")
_EVALUATION = ("val", "validation", "valid", "dev", "eval", "test", "testing")  # In order of preference.
_NO_IMAGE = f"no image by name ({', '.join(SUFFIXES)})"


class Files(Source):
    def __init__(self, paths: Sequence[str], labels: Sequence[int]) -> None:
        self.paths = paths
        self._labels = np.array(labels, np.int32)

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, indices: np.ndarray) -> Tuple[Images, np.ndarray]:
        return [_picture(self.paths[index]) for index in indices], self._labels[indices]


def class_names(data_dir: AnyPath) -> List[str]:
    """The names of the training folder's subfolders, sorted."""
    folder, _ = _splits(data_dir)
    names = [subfolder.name for subfolder in _subfolders(folder)]
    if len(names) < 2:
        raise MissingData(
            f"dataset: folder needs a subfolder for each of two or more classes, but {folder} has {len(names)}. "
            "Check data_dir; without the data, set class_names or num_classes."
        )
    return names


def open_folders(data_dir: AnyPath, training: bool, names: Sequence[str]) -> Optional[Source]:
    """The images in data_dir/train/CLASS or data_dir/CLASS; for evaluation those in data_dir/val/CLASS, if any."""
    folder = _splits(data_dir)[0 if training else 1]
    if folder is None:
        return None
    numbers = _class_numbers(names)
    paths: List[str] = []
    labels: List[int] = []
    others: List[str] = []
    for subfolder in _subfolders(folder):
        number = numbers.get(subfolder.name, numbers.get(_composed(subfolder.name)))
        if number is None:
            raise UserError(f"{subfolder} is not one of the {len(names)} classes.{suggest(subfolder.name, names)}")
        found = sorted(_images_under(subfolder, others))
        if training and not found:
            raise UserError(f"{subfolder} holds no images ({', '.join(SUFFIXES)}). Fill it or remove it.")
        paths += found
        labels += [number] * len(found)
    if not paths:
        raise MissingData(f"{folder} holds no folders of images, one for each class. Check data_dir.")
    report_left_out(others, _NO_IMAGE)
    report_left_out([entry for entry in listed(folder) if _is_image(entry) and entry.is_file()], "in no class's folder")
    return Files(paths, labels)


def open_files(patterns: Sequence[str]) -> Files:
    """The images that files, folders and glob patterns name, in the order given. Their labels are all 0."""
    paths: List[str] = []
    others: List[str] = []
    for pattern in patterns:
        path = as_path(pattern)
        if path.exists():
            found = sorted(_images_under(path, others)) if path.is_dir() else [pattern]
        else:
            matches = [match for match in matching(path) if visible(match.name)]
            found = [str(match) for match in matches if _is_image(match)]
            others += [str(match) for match in matches if not _is_image(match) and match.is_file()]
        if not found:
            raise UserError(f"predict_file names {pattern}, where there is no image ({', '.join(SUFFIXES)}).")
        paths += found
    report_left_out(others, _NO_IMAGE)
    return Files(paths, [0] * len(paths))


def _picture(path: str) -> Images:
    with open_bytes(path) as file:
        return decode(file, path)


def _splits(data_dir: AnyPath) -> Tuple[AnyPath, Optional[AnyPath]]:
    """The folder of the training classes, and that of the evaluation classes."""
    present = _subfolders(data_dir)
    trainings, evaluations = _named(present, _TRAINING), _named(present, _EVALUATION)
    # A class may be called train_station, so a longer name counts only where most folders are named as splits.
    are_splits = evaluations and 2 * len({*trainings, *evaluations}) > len(present)
    candidates = [folder for folder in trainings if are_splits or folder.name.lower() in _TRAINING]
    training = next(filter(_subfolders, candidates), None)
    if training is None:
        _refuse_splits_as_classes(present, trainings, evaluations)
        return data_dir, None
    # Competitions give their test images without labels.
    labelled = (folder for folder in evaluations if "test" not in folder.name.lower() or _subfolders(folder))
    evaluation = next((folder for folder in labelled if folder != training), None)
    unused = [folder for folder in present if folder not in (training, evaluation)]
    report_left_out(
        unused, f"training reads {training.name}" + (f" and evaluation {evaluation.name}" if evaluation else "")
    )
    return training, evaluation


def _refuse_splits_as_classes(present: List[AnyPath], trainings: List[AnyPath], evaluations: List[AnyPath]) -> None:
    """These layouts would train on the evaluation images."""
    layout = "Lay the images out as train/CLASS and val/CLASS."
    if trainings and evaluations and set(present) == {*trainings, *evaluations}:
        raise UserError(f"{trainings[0]} has no folder for each class. {layout}")
    inner = _subfolders(present[0]) if present else []
    if _named(inner, _TRAINING) and _named(inner, _EVALUATION):
        raise UserError(
            f"{present[0]} has the splits inside it. Give that folder as data_dir, if it is no class. {layout}"
        )


def _named(folders: Sequence[AnyPath], words: Sequence[str]) -> List[AnyPath]:
    """The folders that have one of the words in their names, in the words' order; the shortest name first."""
    by_length = sorted(folders, key=lambda folder: len(folder.name))
    return [folder for word in words for folder in by_length if word in re.findall("[a-z]+", folder.name.lower())]


def _class_numbers(names: Sequence[str]) -> Dict[str, int]:
    return {spelling(name): number for spelling in (_composed, str) for number, name in enumerate(names)}


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores an accent apart from its letter.


def _subfolders(folder: AnyPath) -> List[AnyPath]:
    if not folder.is_dir():
        raise MissingData(f"Cannot read {folder}: it is not a folder. Check data_dir.")
    return [entry for entry in listed(folder) if not _is_image(entry) and entry.is_dir()]


def _images_under(folder: AnyPath, others: List[str], above: Optional[Set[AnyPath]] = None) -> List[str]:
    """The images at any depth, through links too. Other files are added to `others`."""
    if folder.resolve() in (above or ()):  # A link back up.
        return []
    images = []
    for entry in listed(folder):
        if _is_image(entry):
            images.append(str(entry))
        elif entry.is_dir():
            images += _images_under(entry, others, {*(above or ()), folder.resolve()})
        else:
            others.append(str(entry))
    return images


def _is_image(path: AnyPath) -> bool:
    return path.name.lower().endswith(SUFFIXES)
