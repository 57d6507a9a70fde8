"""The workloads, in terms that every contender shares: sizes, cuts, initial weights and data."""

import zlib
from dataclasses import dataclass
from typing import List, Sequence, Tuple

import numpy as np

DEVICES = 2
LEARNING_RATE = 0.01
WIDTH, HEADS, TOKENS = 256, 4, 128
CHANNELS, IMAGE_SIDE = 32, 32


@dataclass(frozen=True)
class Workload:
    """A float32 model of `layers` layers, which both sides cut at the same places.

    Attributes:
        cuts: the layers at which the later three of four stages begin. Two stages meet at the middle one.
        schedule: the one that pipestages uses. The peer tries all of its own.
        merged: its `merge_weight_gradients`.
    """

    name: str
    kind: str
    layers: int
    cuts: Tuple[int, int, int]
    example_shape: Tuple[int, ...]
    micro_batch: int
    count: int
    schedule: str = "Grouped"
    merged: int = 1
    trains: bool = True

    def stage_layers(self, stages: int) -> List[range]:
        edges = [0, *(self.cuts if stages == 4 else self.cuts[1:2]), self.layers]
        return [range(start, end) for start, end in zip(edges, edges[1:])]

    def data(self, name: str) -> np.ndarray:
        """One step's inputs or targets, as [count, micro-batch, ...]."""
        return normal(name, (self.count, self.micro_batch) + self.example_shape)

    def labels(self, classes: int) -> np.ndarray:
        return np.random.RandomState(0).randint(classes, size=(self.count, self.micro_batch))


# BERT's layers are its embeddings, four encoders and its head; ResNet's are its stem, nine units and its classifier.
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("transformer-4x16", "transformer", 4, (1, 2, 3), (TOKENS, WIDTH), 4, 16),
        Workload("transformer-1x32", "transformer", 4, (1, 2, 3), (TOKENS, WIDTH), 1, 32, merged=4),
        Workload("convolution-8x16", "convolution", 8, (2, 4, 6), (IMAGE_SIDE, IMAGE_SIDE, CHANNELS), 8, 16),
        Workload("dense-8x64", "dense", 4, (1, 2, 3), (WIDTH,), 8, 64, merged=16),
        Workload("resnet20-16x16", "resnet", 11, (2, 4, 7), (IMAGE_SIDE, IMAGE_SIDE, 3), 16, 16),
        Workload("bert-mini-4x16", "bert", 6, (2, 3, 5), (TOKENS,), 4, 16),
        Workload("bert-mini-inference-4x32", "bert", 6, (2, 3, 4), (TOKENS,), 4, 32, trains=False),
    ]
}


def device_mapping(schedule: str, devices: int = DEVICES) -> List[int]:
    """One stage on each device, or two for the schedules that have virtual stages."""
    there = list(range(devices))
    return there + {"Looped": there, "ZeroBubbleV": there[::-1]}.get(schedule, [])


HALVES, LOOP, V = map(device_mapping, ("Grouped", "Looped", "ZeroBubbleV"))


def normal(name: str, shape: Sequence[int]) -> np.ndarray:
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def kernel(name: str, shape: Sequence[int]) -> np.ndarray:
    """Initial weights in TensorFlow's layout, with the outputs last."""
    return normal(name, shape) / np.float32(np.sqrt(np.prod(shape[:-1])))
