"""`torch.distributed.pipelining` at its best: 1F1B, and for each stage one process on a core of its own."""

import os
from typing import Callable

import torch
from torch import distributed
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from benchmarks import torch_bert, torch_layers
from benchmarks.workloads import STAGES, Workload


def prepare(workload: Workload, rank: int, meeting_file: str) -> Callable[[], float]:
    cores = sorted(os.sched_getaffinity(0))
    torch.set_num_threads(max(len(cores) // STAGES, 1))
    torch.set_flush_denormal(True)  # as TensorFlow does
    distributed.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=STAGES)
    os.sched_setaffinity(0, cores[rank::STAGES] or cores)
    part = (torch_bert if workload.kind == "bert" else torch_layers).part(workload, rank)
    stage = PipelineStage(part.module, rank, STAGES, torch.device("cpu"))
    schedule = Schedule1F1B(stage, workload.count, loss_fn=part.loss)
    *inputs, target = (torch.from_numpy(array).flatten(0, 1) for array in part.inputs + [part.target])

    def step() -> float:
        losses: list = []
        if rank:
            schedule.step(target=target, losses=losses, return_outputs=False)
        else:
            schedule.step(*inputs)
        part.update()
        part.module.zero_grad()
        return float(torch.stack(losses).detach().mean()) if losses else 0.0

    return step
