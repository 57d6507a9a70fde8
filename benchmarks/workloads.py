"""The workloads, in terms that every contender shares: sizes, cuts, initial weights and data."""

import os
import shutil
import subprocess
import zlib
from dataclasses import dataclass, replace
from typing import List, Sequence, Tuple

import numpy as np

DEVICES = 2
LEARNING_RATE = 0.01
HEAD_WIDTH = 64
CHANNELS, IMAGE_SIDE = 32, 32


@dataclass(frozen=True)
class Workload:
    """A model of `layers` layers with float32 weights, which both sides cut at the same places.

    Attributes:
        cuts: the layers at which the later stages begin, where there are most. Fewer stages skip some of them.
        devices: each has one stage, except under the peer's schedules that give it two.
        schedule: the one that pipestages uses. The peer tries all of its own.
        merged: the `merge_weight_gradients` to try, in the table about that option only.
        bfloat16: whether it computes in that type, by each library's autocast.
    """

    name: str
    kind: str
    layers: int
    cuts: Tuple[int, ...]
    micro_batch: int
    count: int
    width: int = 256
    tokens: int = 128
    devices: int = DEVICES
    schedule: str = "Grouped"
    merged: int = 1
    trains: bool = True
    bfloat16: bool = False
    needs_gpu: bool = False

    @property
    def heads(self) -> int:
        return self.width // HEAD_WIDTH

    @property
    def example_shape(self) -> Tuple[int, ...]:
        """A large transformer's example is the outer product of two vectors, so that its feed costs nothing."""
        return {
            "transformer": (self.tokens, self.width),
            "large": (self.tokens + self.width,),
            "convolution": (IMAGE_SIDE, IMAGE_SIDE, CHANNELS),
            "dense": (self.width,),
            "resnet": (IMAGE_SIDE, IMAGE_SIDE, 3),
        }[self.kind]

    def stage_layers(self, stages: int) -> List[range]:
        edges = [0, *self.cuts, self.layers][:: (len(self.cuts) + 1) // stages]
        return [range(start, end) for start, end in zip(edges, edges[1:])]

    def data(self, name: str) -> np.ndarray:
        """One step's inputs or targets, as [count, micro-batch, ...]."""
        return normal(name, (self.count, self.micro_batch) + self.example_shape)

    def labels(self, classes: int) -> np.ndarray:
        return np.random.RandomState(0).randint(classes, size=(self.count, self.micro_batch))


_LARGE = Workload("large-transformer", "large", 8, (1, 2, 3, 4, 5, 6, 7), 4, 32)
_ON_A_GPU = {"bfloat16": True, "needs_gpu": True}

# BERT's layers are its embeddings, its encoders and its head; ResNet's are its stem, nine units and its classifier.
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("transformer-4x16", "transformer", 4, (1, 2, 3), 4, 16),
        Workload("transformer-1x32", "transformer", 4, (1, 2, 3), 1, 32, merged=4),
        Workload("convolution-8x16", "convolution", 8, (2, 4, 6), 8, 16),
        Workload("dense-8x64", "dense", 4, (1, 2, 3), 8, 64, merged=16),
        Workload("resnet20-16x16", "resnet", 11, (2, 4, 7), 16, 16),
        Workload("bert-mini-4x16", "bert", 6, (2, 3, 5), 4, 16),
        Workload("bert-mini-inference-4x32", "bert", 6, (2, 3, 4), 4, 32, trains=False),
        *(replace(_LARGE, name=f"large-transformer-{devices}-stages", devices=devices) for devices in (2, 4, 8)),
        replace(_LARGE, name="large-transformer-gpu", micro_batch=8, count=16, width=1024, tokens=512, **_ON_A_GPU),
        Workload("bert-base-gpu", "bert", 14, (4, 7, 10), 32, 16, width=768, **_ON_A_GPU),
    ]
}


def suits_this_machine(workload: Workload) -> bool:
    """A machine with a GPU runs the workloads for one, and any other those that it has a core a device for."""
    if shutil.which("nvidia-smi") and b"GPU" in subprocess.run(["nvidia-smi", "-L"], stdout=subprocess.PIPE).stdout[:3]:
        return workload.needs_gpu
    return not workload.needs_gpu and workload.devices <= max(len(os.sched_getaffinity(0)), DEVICES)


def device_mapping(schedule: str, devices: int = DEVICES) -> List[int]:
    """One stage on each device, or two for the schedules that have virtual stages."""
    there = list(range(devices))
    return there + {"Looped": there, "ZeroBubbleV": there[::-1]}.get(schedule, [])


HALVES = device_mapping("Grouped")


def normal(name: str, shape: Sequence[int]) -> np.ndarray:
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def kernel(name: str, shape: Sequence[int]) -> np.ndarray:
    """Initial weights in TensorFlow's layout, with the outputs last."""
    return normal(name, shape) / np.float32(np.sqrt(np.prod(shape[:-1])))
