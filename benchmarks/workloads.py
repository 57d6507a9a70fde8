"""The workloads, in terms that every contender shares: sizes, initial weights and data."""

import zlib
from dataclasses import dataclass
from typing import Sequence, Tuple

import numpy as np

STAGES = 2
LEARNING_RATE = 0.01
WIDTH, HEADS, TOKENS = 256, 4, 128
CHANNELS, IMAGE_SIDE = 32, 32


@dataclass(frozen=True)
class Workload:
    """`layers` layers of one kind, in float32. Except for BERT: cut in the middle, with SGD on a squared error."""

    name: str
    kind: str
    layers: int
    example_shape: Tuple[int, ...]
    micro_batch: int
    count: int

    def stage_layers(self, stage: int) -> range:
        return range(stage * self.layers // STAGES, (stage + 1) * self.layers // STAGES)

    def data(self, name: str) -> np.ndarray:
        """One step's inputs or targets, as [count, micro-batch, ...]."""
        return normal(name, (self.count, self.micro_batch) + self.example_shape)


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("transformer-4x16", "transformer", 4, (TOKENS, WIDTH), 4, 16),
        Workload("transformer-1x32", "transformer", 4, (TOKENS, WIDTH), 1, 32),
        Workload("convolution-8x16", "convolution", 8, (IMAGE_SIDE, IMAGE_SIDE, CHANNELS), 8, 16),
        Workload("dense-8x64", "dense", 4, (WIDTH,), 8, 64),
        Workload("bert-mini-4x16", "bert", 4, (TOKENS,), 4, 16),
    ]
}


def normal(name: str, shape: Sequence[int]) -> np.ndarray:
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def kernel(name: str, shape: Sequence[int]) -> np.ndarray:
    """Initial weights in TensorFlow's layout, with the outputs last."""
    return normal(name, shape) / np.float32(np.sqrt(np.prod(shape[:-1])))
