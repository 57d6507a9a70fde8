"""From stored images to the model's input. Given a random state, each kind augments; given None, it does not."""

import math
from dataclasses import dataclass
from typing import Optional, Sequence, Tuple, Union

import numpy as np
from PIL import Image

from resnet.data.pictures import as_picture, resized, scaled_middle
from resnet.data.source import Images

Random = np.random.RandomState  # Unlike NumPy's newer generators, it promises the same draws in every release.
Box = Tuple[float, float, float, float]

WHOLE = "whole"  # The crop_pct that squeezes the whole image into the square.
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GRAPHCORE_MEAN = (123.68 / 255, 116.78 / 255, 103.94 / 255)


@dataclass(frozen=True)
class WholeImages:
    """The CIFAR recipe: standardise each image; to train, flip it, pad it with zeros and crop it back at random."""

    size: int
    channels: int
    flip: bool
    padding: int

    def __call__(self, images: Images, random: Optional[Random]) -> np.ndarray:
        if not isinstance(images, np.ndarray) or images.shape[1:] != (self.size, self.size, self.channels):
            images = np.stack([resized(as_picture(image, self.channels), self.size) for image in images])
        images = _standardised(images)
        if random is not None and self.flip:
            chosen = random.rand(len(images)) < 0.5
            images[chosen] = images[chosen, :, ::-1]
        return self._shifted(images, random) if random is not None and self.padding else images

    def _shifted(self, images: np.ndarray, random: Random) -> np.ndarray:
        margin, size = self.padding, self.size
        padded = np.zeros((len(images), size + 2 * margin, size + 2 * margin, self.channels), np.float32)
        padded[:, margin:-margin, margin:-margin] = images
        for index, (top, left) in enumerate(random.randint(2 * margin + 1, size=(len(images), 2)).tolist()):
            images[index] = padded[index, top : top + size, left : left + size]
        return images


@dataclass(frozen=True)
class Crops:
    """The ImageNet recipe: a random crop and flip to train, else the middle of the image; then centre the colours.

    The fields from `mean` on are the config's `image_mean`, `image_std`, `crop_pct` and `resample`.
    """

    size: int
    flip: bool
    normalise: bool
    mean: Optional[Sequence[float]] = None
    deviation: Optional[Sequence[float]] = None
    crop_pct: Union[float, str, None] = None
    resample: Optional[str] = None
    channels = 3

    def __call__(self, images: Images, random: Optional[Random]) -> np.ndarray:
        crops = np.empty((len(images), self.size, self.size, 3), np.float32)
        for index, image in enumerate(images):
            picture = as_picture(image, 3)
            if random is None:
                crops[index] = self._middle(picture)
            else:
                crop = resized(picture, self.size, _random_box(*picture.size, random))
                crops[index] = crop[:, ::-1] if self.flip and random.rand() < 0.5 else crop
        rows = crops.reshape(-1, self.size * 3)  # NumPy broadcasts over long rows far faster than over triples.
        rows -= self._row(self.mean or (_IMAGENET_MEAN if self.normalise else _GRAPHCORE_MEAN))
        if self.normalise or self.deviation:
            rows /= self._row(self.deviation or _IMAGENET_DEVIATION)
        return crops

    def _row(self, fractions: Sequence[float]) -> np.ndarray:
        return np.resize(255 * np.array(fractions), self.size * 3).astype(np.float32)

    def _middle(self, picture: Image.Image) -> np.ndarray:
        resample = self.resample or "bilinear"
        if self.crop_pct is None or self.crop_pct == WHOLE:
            return resized(picture, self.size, None if self.crop_pct else _middle_box(*picture.size), resample)
        return scaled_middle(picture, int(self.size / float(self.crop_pct)), self.size, resample)


Preprocess = Union[WholeImages, Crops]


def _standardised(images: np.ndarray) -> np.ndarray:
    rows = images.reshape(len(images), -1).astype(np.float32)
    rows -= rows.mean(axis=1, keepdims=True)
    deviation = np.sqrt(np.square(rows).mean(axis=1, keepdims=True))
    rows /= np.maximum(deviation, 1 / math.sqrt(rows.shape[1]))  # The floor is for an image of one colour.
    return rows.reshape(images.shape)


def _middle_box(width: int, height: int) -> Box:
    """What scaling the short side to 256 and taking the middle 224 x 224 leaves."""
    side = min(width, height) * 224 / 256
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _random_box(width: int, height: int, random: Random) -> Box:
    """5 to 100% of the area, with an aspect ratio from 3:4 to 4:3; the whole image if ten draws do not fit."""
    for _ in range(10):
        area, aspect = width * height * random.uniform(0.05, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(width - across + 1), random.randint(height - down + 1)
            return left, top, left + across, top + down
    return 0, 0, width, height
