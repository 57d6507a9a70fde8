"""From the numbers of examples to a batch of images that is ready for the network, in NumPy and Pillow."""

import zlib
from typing import Any, Mapping, Optional

import numpy as np

from pipestages.run import Mode
from resnet.data import folders
from resnet.data.catalogue import open_source
from resnet.data.mixing import Batch, Mixing
from resnet.data.preprocess import Crops, Preprocess, Random, WholeImages
from resnet.data.source import MissingData, Source

_SAMPLES = 16


class Loader:
    """The images of one mode, for a config that `settings.resolve` has completed."""

    def __init__(self, config: Mapping[str, Any], mode: Mode, source: Source) -> None:
        self.mode, self.source, self._preprocess = mode, source, preprocess_of(config)
        self.mixing = Mixing(config["num_classes"], config["mixup_alpha"], config["cutmix_lambda"])

    def __call__(self, indices: np.ndarray, key: Optional[np.ndarray] = None) -> Batch:
        """With a `key`, the images are augmented."""
        images, labels = self.source.read(indices)
        if key is None:
            return self._preprocess(images, None), labels
        random = Random(key)
        return self.mixing(self._preprocess(images, random), labels, random)

    def fingerprint(self) -> str:
        """Tells another host's copy of the data, or its decoder, from ours by the count and a few of the examples."""
        images, labels = self.source.read(np.linspace(0, len(self.source) - 1, _SAMPLES).astype(np.int64))
        pixels = [zlib.crc32(np.asarray(image).tobytes()) for image in images]
        return repr([len(self.source), labels.tolist(), pixels])


def preprocess_of(config: Mapping[str, Any]) -> Preprocess:
    size, flip = config["image_size"], config["flip"]
    if config["model_family"] == "cifar":
        return WholeImages(size, config["image_channels"], flip, config["crop_padding"])
    names = ("normalise_input", "image_mean", "image_std", "crop_pct", "resample")
    return Crops(size, flip, *(config[name] for name in names))


def source_of(config: Mapping[str, Any], mode: Mode) -> Optional[Source]:
    """None for generated data, or where there is nothing to evaluate."""
    if mode is Mode.PREDICT:
        return folders.open_files(config["predict_file"])
    return None if config["generated_data"] else open_source(config, training=mode is Mode.TRAIN)


def open_loader(config: Mapping[str, Any], mode: str) -> Loader:
    """What a cluster's worker calls to get a loader of its own."""
    source = source_of(config, Mode(mode))
    if source is None:
        raise MissingData(f"{config['data_dir']} has no part to evaluate.")
    return Loader(config, Mode(mode), source)
