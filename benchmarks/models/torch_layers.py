"""The workloads' layers in PyTorch, with its fused attention, GELU and norms."""

import functools
from typing import Any, Callable, List, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import CHANNELS, HEAD_WIDTH, LEARNING_RATE, Workload, kernel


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
    def __init__(self, name: str, width: int, projections: Sequence[str] = ("query", "key", "value")) -> None:
        super().__init__()
        outputs = 3 * width // len(projections)
        self.projections = nn.ModuleList(linear(f"{name}/{role}", width, outputs) for role in projections)
        self.output = linear(name + "/output", width, width)
        self.up, self.down = linear(name + "/up", width, 4 * width), linear(name + "/down", 4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Any) -> Any:
        parts = [layer(x) for layer in self.projections]
        parts = parts if len(parts) > 1 else parts[0].chunk(3, 2)
        heads = [part.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts]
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


class OuterProduct(nn.Module):
    def __init__(self, split: int) -> None:
        super().__init__()
        self.split = split

    def forward(self, example: Any) -> Any:
        return example[:, : self.split, None] * example[:, None, self.split :]


def model(workload: Workload) -> Model:
    width = workload.width
    make = {
        "transformer": lambda name: Transformer(name, width),
        "large": lambda name: Transformer(name, width, ["qkv"]),
        "convolution": Convolution,
        "dense": lambda name: nn.Sequential(linear(name, width, width), nn.ReLU(inplace=True)),
    }[workload.kind]
    layers, loss = [make(f"layer{layer}") for layer in range(workload.layers)], functional.mse_loss
    if workload.kind == "large":
        whole = OuterProduct(workload.tokens)
        layers[0], loss = nn.Sequential(whole, layers[0]), lambda x, target: functional.mse_loss(x, whole(target))
    optimizer = functools.partial(torch.optim.SGD, lr=LEARNING_RATE, fused=True)
    return Model(layers, loss, optimizer, [workload.data("inputs")], workload.data("targets"))
