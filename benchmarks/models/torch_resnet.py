"""The CIFAR ResNet-20 in PyTorch, channels last.

TensorFlow pads a strided convolution after the image and PyTorch before it. With images and filters turned by half a
circle the two compute the same network, and neither pays for a separate padding.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.models.torch_layers import Model
from benchmarks.workloads import LEARNING_RATE, Workload, kernel


def _normed(name: str, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    weight = torch.from_numpy(kernel(f"all/{name}/weight", [3, 3, inputs, outputs])).flip(0, 1).permute(3, 2, 0, 1)
    layer.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Stem(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.normed = _normed("stage0/conv0", 3, 16)

    def forward(self, x: Any) -> Any:
        return self.normed(x.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)


class Unit(nn.Module):
    def __init__(self, level: int, number: int) -> None:
        super().__init__()
        name, width = f"stage{level}/unit{number}", 8 * 2**level
        self.stride = 2 if level > 1 and number == 1 else 1
        self.first = _normed(name + "/conv1", width // self.stride, width, self.stride)
        self.second = _normed(name + "/conv2", width, width)

    def forward(self, x: Any) -> Any:
        shortcut = functional.pad(x[:, 1::2, 1::2], (0, x.shape[3])) if self.stride > 1 else x
        branch = self.second(self.first(x.permute(0, 3, 1, 2)).relu_())
        return branch.add_(shortcut.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)


class Classifier(nn.Linear):
    def __init__(self) -> None:
        super().__init__(64, 10)
        self.weight = nn.Parameter(torch.from_numpy(kernel("all/fc1/weight", [64, 10]).T.copy()))
        nn.init.zeros_(self.bias)

    def forward(self, x: Any) -> Any:
        return super().forward(x.mean((1, 2)))


def model(workload: Workload) -> Model:
    layers = [Stem(), *(Unit(level, number) for level in (1, 2, 3) for number in (1, 2, 3)), Classifier()]
    optimizer = functools.partial(torch.optim.SGD, lr=LEARNING_RATE, momentum=0.9, fused=True)
    images = np.flip(workload.data("inputs"), (2, 3)).copy()
    return Model(layers, functional.cross_entropy, optimizer, [images], workload.labels(10))
