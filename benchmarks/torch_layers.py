"""The workloads' layers in PyTorch, with its fused attention, GELU and norms."""

import functools
from typing import Any, Callable, List, NamedTuple, Optional

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import CHANNELS, HEADS, LEARNING_RATE, TOKENS, WIDTH, Workload, kernel


class Model(NamedTuple):
    """The data is one step's, as [count, micro-batch, ...]. The first and the last layer share the weight `tied`."""

    layers: List[nn.Module]
    loss: Callable[[Any, Any], Any]
    optimizer: Callable[[List[nn.Parameter]], Any]
    inputs: List[np.ndarray]
    target: np.ndarray
    tied: Optional[nn.Parameter] = None


def linear(name: str, inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.copy_(torch.from_numpy(kernel(name, [inputs, outputs]).T))
        layer.bias.zero_()
    return layer


class Transformer(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.projections = nn.ModuleList(linear(f"{name}/{role}", WIDTH, WIDTH) for role in ("query", "key", "value"))
        self.output = linear(name + "/output", WIDTH, WIDTH)
        self.up, self.down = linear(name + "/up", WIDTH, 4 * WIDTH), linear(name + "/down", 4 * WIDTH, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Any) -> Any:
        heads = [layer(x).view(-1, TOKENS, HEADS, WIDTH // HEADS).transpose(1, 2) for layer in self.projections]
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
        x = self.norm1(x + self.output(attended))
        return self.norm2(x + self.down(functional.gelu(self.up(x))))


class Convolution(nn.Module):
    """Channels last, which is faster on a CPU. The permutations move no data."""

    def __init__(self, name: str) -> None:
        super().__init__()
        weight = torch.from_numpy(kernel(name, [3, 3, CHANNELS, CHANNELS])).permute(3, 2, 0, 1)
        self.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
        self.norm = nn.BatchNorm2d(CHANNELS)

    def forward(self, x: Any) -> Any:
        x = self.norm(functional.conv2d(x.permute(0, 3, 1, 2), self.weight, padding=1))
        return functional.relu(x, inplace=True).permute(0, 2, 3, 1)


def _dense(name: str) -> nn.Module:
    return nn.Sequential(linear(name, WIDTH, WIDTH), nn.ReLU(inplace=True))


def model(workload: Workload) -> Model:
    make = {"transformer": Transformer, "convolution": Convolution, "dense": _dense}[workload.kind]
    layers = [make(f"layer{layer}") for layer in range(workload.layers)]
    optimizer = functools.partial(torch.optim.SGD, lr=LEARNING_RATE, fused=True)
    return Model(layers, functional.mse_loss, optimizer, [workload.data("inputs")], workload.data("targets"))
