"""Starts the contenders, each in processes of its own, since TensorFlow's settings are fixed for a process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Dict, List, Sequence, Tuple

from benchmarks.trials import CHOSE
from benchmarks.workloads import Workload

ENGINE, ONE_CORE, MERGED = "pipestages", "one core", "merged"
PEER, DEFAULT_LOOP, TUNED_LOOP, XLA_LOOP = "torch", "default loop", "tuned loop", "XLA loop"
TORCH_LOOP, COMPILED_TORCH = "torch loop", "torch.compile"
KERAS_DOOR, EAGER_STEP, ON_KERAS_LAYERS = "PipelinedModel", "PipelinedStep", "pipeline()"
KERAS_WHOLE, KERAS_ACCUMULATING = "Keras on the whole batch", "Keras, accumulating"
_TUNED = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_OVERRIDE_GLOBAL_THREADPOOL": "1"}  # the latter lets it try several pools
# Loopback only; and an allocator that keeps its pages, which makes the peer faster.
_PEER = {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


class Contender:
    def __init__(
        self,
        name: str,
        commands: Sequence[Sequence[str]],
        variables: Dict[str, str],
        log: Path,
        entry: Sequence[str] = (),
    ) -> None:
        """`entry` goes before each command, to run it on another host."""
        self.name, self.log = name, log
        environment = {key: value for key, value in os.environ.items() if key not in _TUNED}
        with open(log, "w") as errors:
            self._processes = [
                subprocess.Popen(
                    [*entry, sys.executable, "-u", "-m", "benchmarks.contenders.worker", *command],
                    cwd=Path(__file__).resolve().parents[2],
                    env={**environment, **variables},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    bufsize=0,
                )
                for command in commands
            ]
        self.pid = self._processes[0].pid

    def run(self, steps: int) -> Tuple[float, List[float]]:
        """Return the seconds for each step, and the steps' losses."""
        start = time.perf_counter()
        for process in self._processes:
            process.stdin.write(b"%d\n" % steps)
        replies = [process.stdout.readline() for process in self._processes]
        if not all(replies):
            raise RuntimeError(f"{self.name} failed:\n{self.log.read_text()[-3000:]}")
        losses = [sum(parts) for parts in zip(*map(json.loads, replies))]  # only the last stage's process has one
        return (time.perf_counter() - start) / steps, losses

    def close(self) -> None:
        for line in self.log.read_text().splitlines():
            if line.startswith(CHOSE):
                print(f"({self.name} {line})", file=sys.stderr)
        for process in self._processes:
            process.kill()
            process.wait()


def start(name: str, workload: Workload, folder: Path) -> Contender:
    log = folder / f"{workload.name} {name}.log"
    if name == PEER:
        meeting = json.dumps(str(folder / workload.name))
        commands = [
            ["benchmarks.contenders.peer:prepare", workload.name, str(rank), meeting]
            for rank in range(workload.devices)
        ]
        return Contender(name, commands, _PEER, log)
    target, variables = {
        ENGINE: ("benchmarks.contenders.engine:prepare", {}),
        ONE_CORE: ("benchmarks.contenders.engine:prepare_one_core", {}),
        MERGED: ("benchmarks.contenders.engine:prepare_merged", {}),
        ON_KERAS_LAYERS: ("benchmarks.contenders.keras_fit:prepare_graph", {}),
        KERAS_DOOR: ("benchmarks.contenders.keras_fit:prepare_pipelined", {}),
        EAGER_STEP: ("benchmarks.contenders.keras_fit:prepare_step", {}),
        KERAS_WHOLE: ("benchmarks.contenders.keras_fit:prepare_whole", {}),
        KERAS_ACCUMULATING: ("benchmarks.contenders.keras_fit:prepare_accumulating", {}),
        DEFAULT_LOOP: ("benchmarks.contenders.plain_loop:prepare_default", {}),
        XLA_LOOP: ("benchmarks.contenders.plain_loop:prepare_compiled", {}),
        TORCH_LOOP: ("benchmarks.contenders.torch_loop:prepare", _PEER),
        COMPILED_TORCH: ("benchmarks.contenders.torch_loop:prepare_compiled", _PEER),
        TUNED_LOOP: ("benchmarks.contenders.plain_loop:prepare_tuned", _TUNED),
    }[name]
    # The contenders share a GPU, and a workload for the CPU is the same with and without one.
    devices = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if workload.needs_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    return Contender(name, [[target, workload.name]], {**variables, **devices}, log)
