"""The engine as a contender on worker processes, which get their cores and their TF_CONFIG as from `launch`."""

import contextlib
import importlib
import json
import os
import re
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Tuple

import numpy as np

from benchmarks.contenders.processes import Contender
from benchmarks.network import Network
from benchmarks.workloads import Workload
from pipestages.cli.launch import shares
from pipestages.cluster.layout import local_description
from pipestages.cluster.ports import reserved_ports
from pipestages.cluster.transport.secret import make_secret


class Workers:
    """Runs the `prepare` function that `target` names on `count` workers: on this host, or on those of `network`."""

    def __init__(
        self, target: str, workload: Workload, count: int, folder: Path, network: Optional[Network] = None, **given: Any
    ) -> None:
        self.name, self._network, self._stack = f"{count} workers", network, contextlib.ExitStack()
        ports, secret = self._stack.enter_context(reserved_ports(count)), folder / "secret.pem"
        if network:
            make_secret(secret)
        self._workers = []
        for index in range(count):
            description = network.tf_config(index) if network else local_description(ports, index)
            variables = {"TF_CONFIG": description if count > 1 else "{}", "PIPESTAGES_SECRET_FILE": str(secret)}
            command = [f"{__name__}:prepare", workload.name, *map(json.dumps, [target, index, count, given])]
            log, entry = folder / f"{workload.name} worker {index}.log", network.command(index, []) if network else []
            worker = Contender(self.name, [command], variables, log, entry)
            self._workers.append(self._stack.enter_context(contextlib.closing(worker)))

    def run(self, steps: int) -> Tuple[float, List[float]]:
        try:
            return self._workers[0].run(steps)
        except RuntimeError as error:
            others = [worker.log.read_text()[-3000:] for worker in self._workers[1:]]
            raise RuntimeError("\n".join([str(error), *others])) from None

    def bytes_of_a_step(self) -> np.ndarray:
        """What each host sends and receives, with headers and heartbeats. The first step would add the graph."""
        assert self._network
        counts = []
        for _ in range(3):
            self.run(1)
            counts.append([self._network.traffic(host) for host in range(len(self._workers))])
        return np.diff(counts, axis=0).max(axis=0)

    def peak_bytes(self) -> List[int]:
        return [peak_bytes(worker.pid) for worker in self._workers]

    def close(self) -> None:
        self._stack.close()


def peak_bytes(pid: int) -> int:
    """A process's largest resident size so far, or 0 once it has ended."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    return 0


def prepare(workload: Workload, target: str, index: int, count: int, given: Dict[str, Any]) -> Callable[[], float]:
    if count > 1:
        os.sched_setaffinity(0, shares.share(shares.cores(), index, count) or shares.cores())
        importlib.import_module("pipestages").join_cluster(worker_timeout=600)
    module, function = target.split(":")
    return getattr(importlib.import_module(module), function)(workload, **given)
