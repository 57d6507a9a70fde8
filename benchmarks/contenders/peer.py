"""`torch.distributed.pipelining` at its best: its fastest schedule, and for each device a process on its own core."""

import os
from typing import Any, Callable, List

import torch
from torch import distributed, nn
from torch.distributed import pipelining

from benchmarks import trials
from benchmarks.models import torch_bert, torch_layers, torch_resnet
from benchmarks.workloads import Workload, device_mapping

# Each with the schedule of ours that maps stages to devices alike.
SCHEDULES = {
    "1F1B": "Interleaved",
    "GPipe": "GPipe",
    "Interleaved1F1B": "Looped",
    "InterleavedZeroBubble": "Looped",
    "ZBVZeroBubble": "ZeroBubbleV",
}
FOR_INFERENCE = ["GPipe", "Interleaved1F1B"]  # the others differ from these only in the backward pass


class Chain(nn.Sequential):
    @staticmethod
    def through(layers: Any, *values: Any) -> Any:
        for layer in layers:
            result = layer(*values)
            values = result if isinstance(result, tuple) else (result,)
        return result

    def forward(self, *values: Any) -> Any:
        result = self.through(self, *values)
        values = result if isinstance(result, tuple) else (result,)
        # The zero-bubble schedules detach outputs in place, which a view does not allow. This copies nothing.
        values = tuple(torch.ops.aten._unsafe_view(one, one.shape) if one._is_view() else one for one in values)
        return values if isinstance(result, tuple) else values[0]


def torch_model(workload: Workload) -> torch_layers.Model:
    return {"bert": torch_bert, "resnet": torch_resnet}.get(workload.kind, torch_layers).model(workload)


def _prepare(workload: Workload, rank: int, name: str) -> Callable[[], float]:
    model, mapping = torch_model(workload), device_mapping(SCHEDULES[name], workload.devices)
    stages = [
        pipelining.PipelineStage(Chain(*model.layers[span.start : span.stop]), stage, len(mapping), torch.device("cpu"))
        for stage, span in enumerate(workload.stage_layers(len(mapping)))
        if mapping[stage] == rank
    ]
    # Its own scaling of gradients takes a pass over them, and would divide a tied weight's twice.
    schedule = getattr(pipelining, "Schedule" + name)(
        stages if len(stages) > 1 else stages[0],
        workload.count,
        loss_fn=lambda output, target: model.loss(output, target) / workload.count,
        scale_grads=False,
    )
    optimizer = model.optimizer(list(nn.ModuleList(stage.submod for stage in stages).parameters()))
    *inputs, target = (torch.from_numpy(array).flatten(0, 1) for array in model.inputs + [model.target])
    inputs = inputs if rank == mapping[0] else []

    def step() -> float:
        losses: List[Any] = []
        ending = {"target": target, "losses": losses} if rank == mapping[-1] else {}
        with torch.set_grad_enabled(workload.trains):
            (schedule.step if workload.trains else schedule.eval)(*inputs, **ending, return_outputs=False)
        if workload.trains:
            if model.tied is not None and rank in (mapping[0], mapping[-1]):
                model.tied.grad = model.tied.grad.to_dense()
                if mapping[0] != mapping[-1]:  # each rank has its own copy, and they add their gradients once per step
                    distributed.all_reduce(model.tied.grad)
            optimizer.step()
            optimizer.zero_grad()
        return float(torch.stack(losses).detach().sum()) if losses else 0.0

    return step


def prepare(workload: Workload, rank: int, meeting_file: str) -> Callable[[], float]:
    cores = sorted(os.sched_getaffinity(0))
    torch.set_num_threads(max(len(cores) // workload.devices, 1))
    torch.set_flush_denormal(True)  # as TensorFlow does
    distributed.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=workload.devices)
    os.sched_setaffinity(0, cores[rank :: workload.devices] or cores)
    names = list(SCHEDULES) if workload.trains else FOR_INFERENCE
    names = [name for name in names if len(device_mapping(SCHEDULES[name], workload.devices)) <= len(workload.cuts) + 1]
    steps = {name: _prepare(workload, rank, name) for name in names}
    times = trials.step_times({name: lambda step=step: (step(), distributed.barrier()) for name, step in steps.items()})
    seconds = torch.tensor([times[name] for name in names])
    distributed.all_reduce(seconds)
    best = names[int(seconds.argmin())]
    if rank == 0:
        print(trials.CHOSE + best)
    return _prepare(workload, rank, best)
