"""mixup (arXiv 1710.09412) and cutmix (arXiv 1905.04899), between neighbours in a micro-batch."""

import math
from dataclasses import dataclass
from typing import Tuple

import numpy as np

from resnet.data.preprocess import Random

Batch = Tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Mixing:
    """mixup, then cutmix. Labels become rows of class weights, in proportion to each image's fraction.

    Attributes:
        mixup_alpha: fractions are drawn from Beta(alpha, alpha); 0 is off.
        cutmix_lambda: the fraction of its area that an image keeps; 1 is off.
    """

    classes: int
    mixup_alpha: float = 0.0
    cutmix_lambda: float = 1.0

    @property
    def is_on(self) -> bool:
        return self.mixup_alpha > 0 or self.cutmix_lambda < 1

    def __call__(self, images: np.ndarray, labels: np.ndarray, random: Random) -> Batch:
        if not self.is_on:
            return images, labels
        weights = (labels[:, None] == np.arange(self.classes)).astype(np.float32)
        if self.mixup_alpha > 0:
            images, weights = self._mixup(images, weights, random)
        return self._cutmix(images, weights, random) if self.cutmix_lambda < 1 else (images, weights)

    def _mixup(self, images: np.ndarray, weights: np.ndarray, random: Random) -> Batch:
        draws = random.beta(self.mixup_alpha, self.mixup_alpha, len(images))
        # Each image keeps the larger fraction, or one could vanish from the micro-batch while another appears twice.
        fraction = np.minimum(draws, 1 - draws).astype(np.float32)[:, None]
        images = images + fraction[..., None, None] * (np.roll(images, 1, axis=0) - images)
        return images, weights + fraction * (np.roll(weights, 1, axis=0) - weights)

    def _cutmix(self, images: np.ndarray, weights: np.ndarray, random: Random) -> Batch:
        size = images.shape[1]
        side = round(size * math.sqrt(1 - self.cutmix_lambda))
        mixed = images.copy()
        for index, (top, left) in enumerate(random.randint(size - side + 1, size=(len(images), 2)).tolist()):
            box = np.s_[top : top + side, left : left + side]
            mixed[index][box] = images[(index + 1) % len(images)][box]  # The other neighbour than mixup's.
        return mixed, weights + (side / size) ** 2 * (np.roll(weights, -1, axis=0) - weights)
