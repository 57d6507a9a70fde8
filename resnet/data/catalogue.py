"""The data sets that the key `dataset` names."""

import functools
from dataclasses import dataclass
from typing import Any, Callable, Dict, Mapping, Optional, Sequence

from pipestages.base.filesystem.paths import AnyPath, as_path
from pipestages.errors import UserError
from resnet.data import cifar, folders, idx, records
from resnet.data.digits import load_digits
from resnet.data.source import Arrays, MissingData, Source


@dataclass(frozen=True)
class Facts:
    """What is known of a data set without reading it, and how it is usually augmented."""

    family: str
    image_size: Optional[int]
    channels: int
    classes: Optional[int]
    train_examples: Optional[int]
    flip: bool = True
    crop_padding: int = 4
    names: Sequence[str] = ()


_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_THINGS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

DATASETS = {
    "digits": Facts("cifar", 8, 1, 10, 1437, flip=False, crop_padding=1),
    "mnist": Facts("cifar", 28, 1, 10, 60_000, flip=False, crop_padding=2),
    "fashion-mnist": Facts("cifar", 28, 1, 10, 60_000, crop_padding=2, names=_CLOTHES),
    "cifar-10": Facts("cifar", 32, 3, 10, 50_000, names=_THINGS),
    "cifar-100": Facts("cifar", 32, 3, 100, 50_000),
    "imagenet": Facts("imagenet", None, 3, 1000, 1_281_167),
    "folder": Facts("imagenet", None, 3, None, None),
}
_READERS: Dict[str, Callable[[AnyPath, bool, int], Source]] = {
    "mnist": functools.partial(idx.open_idx, name="MNIST"),
    "fashion-mnist": functools.partial(idx.open_idx, name="FashionMNIST"),
    "cifar-10": cifar.open_cifar10,
    "cifar-100": cifar.open_cifar100,
    "imagenet": records.open_records,
}


def data_dir(config: Mapping[str, Any]) -> AnyPath:
    if config["data_dir"] is None:
        raise MissingData(f"dataset is {config['dataset']}, so set data_dir to its folder, or generated_data=true.")
    return as_path(config["data_dir"])


def open_source(config: Mapping[str, Any], training: bool) -> Optional[Source]:
    """The training or evaluation examples. None means a folder of classes that has no evaluation part."""
    name, classes = config["dataset"], config["num_classes"]
    if name == "digits":
        images, labels = load_digits("train" if training else "test")
        return Arrays(images * 15, labels, classes, "The digits")  # From 0..16 to about the usual range of a byte.
    if name == "folder":
        names = config["class_names"] or folders.class_names(data_dir(config))
        if len(names) != classes:
            raise UserError(f"num_classes is {classes}, but {data_dir(config)} has folders for {len(names)} classes.")
        return folders.open_folders(data_dir(config), training, names)
    return _READERS[name](data_dir(config), training, classes)
