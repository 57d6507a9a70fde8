"""Plain PyTorch: one process that accumulates the micro-batches' gradients, eagerly or under `torch.compile`."""

from typing import Any, Callable

import torch
from torch import nn

from benchmarks.contenders.peer import Chain, torch_model
from benchmarks.workloads import Workload


def prepare(workload: Workload, compiled: bool = False) -> Callable[[], float]:
    torch.set_flush_denormal(True)  # as TensorFlow does
    model, device = torch_model(workload), "cuda" if workload.needs_gpu else "cpu"
    layers = nn.ModuleList(model.layers).to(device)
    optimizer = model.optimizer(list(layers.parameters()))
    arrays = [torch.from_numpy(array).to(device) for array in model.inputs + [model.target]]
    if compiled:
        layers[0].sparse_lookup = False  # it cannot compile a sparse gradient

    def micro_batch(*values: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=workload.bfloat16):
            return model.loss(Chain.through(layers, *values[:-1]), values[-1]) / workload.count

    run = torch.compile(micro_batch) if compiled else micro_batch

    def step() -> float:
        total = torch.zeros([], device=device)
        for values in zip(*arrays):
            with torch.set_grad_enabled(workload.trains):
                loss = run(*values)
            if workload.trains:
                loss.backward()
            total += loss.detach()
        if workload.trains:
            if model.tied is not None:
                model.tied.grad = model.tied.grad.to_dense()
            optimizer.step()
            optimizer.zero_grad()
        return float(total)

    return step


def prepare_compiled(workload: Workload) -> Callable[[], float]:
    return prepare(workload, compiled=True)
