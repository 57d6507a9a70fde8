"""The engine as a contender on worker processes, which get their cores and their TF_CONFIG as from `launch`."""

import contextlib
import importlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Callable, List, Sequence, Tuple

from benchmarks.contenders.processes import Contender
from benchmarks.workloads import Workload
from pipestages.cli.launch import shares
from pipestages.cluster.layout import local_description
from pipestages.cluster.ports import reserved_ports


class Workers:
    """Runs the `prepare` function that `target` names on `count` workers."""

    def __init__(self, name: str, target: str, workload: Workload, count: int, folder: Path) -> None:
        self.name, self._folder, self._count = name, folder, count
        self._stack = contextlib.ExitStack()
        ports = self._stack.enter_context(reserved_ports(count))
        workers = []
        for index in range(count):
            arguments = map(json.dumps, [target, ports, index, str(self._note(index))])
            command = [f"{__name__}:prepare", workload.name, *arguments]
            worker = Contender(name, [command], {}, folder / f"{workload.name} {name} {index}.log")
            workers.append(self._stack.enter_context(contextlib.closing(worker)))
        self._chief = workers[0]

    def run(self, steps: int) -> Tuple[float, List[float]]:
        return self._chief.run(steps)

    def bytes_of_a_step(self) -> int:
        """All that crosses the loopback interface meanwhile, with headers, heartbeats and other programs' traffic."""
        before = _loopback_bytes()
        self.run(1)
        return _loopback_bytes() - before

    def peak_bytes(self) -> List[int]:
        """Each worker's largest resident size so far."""
        texts = [Path("/proc", self._note(index).read_text(), "status").read_text() for index in range(self._count)]
        return [1024 * int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) for text in texts]

    def close(self) -> None:
        self._stack.close()

    def _note(self, index: int) -> Path:
        return self._folder / f"{self.name} {index}.pid"


def prepare(workload: Workload, target: str, ports: Sequence[int], index: int, note: str) -> Callable[[], float]:
    Path(note).write_text(str(os.getpid()))
    if len(ports) > 1:
        os.environ["TF_CONFIG"] = local_description(ports, index)
        os.sched_setaffinity(0, shares.share(shares.cores(), index, len(ports)) or shares.cores())
        importlib.import_module("pipestages").join_cluster(worker_timeout=600)
    module, function = target.split(":")
    return getattr(importlib.import_module(module), function)(replace(workload, schedule="Interleaved"))  # one cut


def _loopback_bytes() -> int:
    return int(re.findall(r"\blo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])
