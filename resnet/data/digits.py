"""The bundled UCI handwritten digits. Their credit and licence are in digits.md."""

from pathlib import Path
from typing import Tuple

import numpy as np


def load_digits(split: str) -> Tuple[np.ndarray, np.ndarray]:
    """Returns the images (uint8, [n, 8, 8, 1], from 0 to 16) and labels (int32) of "train" or "test".

    "test" is a fixed fifth, 360 of the 1,797 images, that holds every digit in proportion.
    """
    if split not in ("train", "test"):
        raise ValueError(f"The digits have the splits 'train' and 'test', not {split!r}.")
    table = np.loadtxt(str(Path(__file__).with_name("digits.csv.gz")), delimiter=",", dtype=np.uint8)
    held_out = np.zeros(len(table), bool)
    held_out[np.argsort(table[:, -1], kind="stable")[::5]] = True
    rows = table[held_out if split == "test" else ~held_out]
    return rows[:, :-1].reshape(-1, 8, 8, 1), rows[:, -1].astype(np.int32)
