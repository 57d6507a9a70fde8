"""Starts the workers, waits for their end, and starts them again if one was lost."""

import contextlib
import logging
import os
import time
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from pipestages.base.failures import Ended, Stopped
from pipestages.base.signals import deferred_signals, describe_kill
from pipestages.cli.launch import shares
from pipestages.cli.launch.group import ProcessGroup
from pipestages.cluster import layout
from pipestages.cluster.exits import WORKER_LOST
from pipestages.cluster.options import ClusterOptions
from pipestages.cluster.ports import reserved_ports
from pipestages.cluster.transport.routes import require_private_sockets
from pipestages.errors import UserError

MAX_WORKERS = 256
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_TO_FOLLOW = 15  # for the other workers to end by themselves, with their own messages, once one has

_logger = logging.getLogger(__name__)


class _Ending(NamedTuple):
    """The exit that decided an attempt. A negative status is a signal, as in `subprocess`."""

    worker: int
    status: int


def launch(command: Sequence[str], workers: Optional[int], max_restarts: int, cluster: ClusterOptions) -> None:
    """Runs `command` as each worker. Raises Ended if it fails, or Stopped after a signal, which goes to the chief.

    With `workers` None, it runs this host's task in the environment's cluster.
    """
    _check(workers, cluster)
    with deferred_signals() as signals:
        for restarts in range(max_restarts + 1):
            if restarts:
                _logger.warning("Restart %d of %d, from the last checkpoint.", restarts, max_restarts)
            worker, status = _attempt(command, workers, cluster, signals)
            if status == 0:
                return
            if signals:
                raise Stopped(signals[0])
            if status < 0:
                _logger.warning("%s", describe_kill(f"Worker {worker}" if workers else "The task", -status))
            elif status != WORKER_LOST:
                raise Ended(status)  # a mistake or a divergence, which would only happen again
    if max_restarts:
        _logger.warning("No restart is left. The same command goes on from the last checkpoint.")
    raise Ended(WORKER_LOST)


def _check(workers: Optional[int], cluster: ClusterOptions) -> None:
    if workers is None and not layout.is_described():
        raise UserError("launch needs --workers N, since neither TF_CONFIG nor Slurm describes a cluster.")
    if workers is not None and layout.is_described():
        raise UserError("TF_CONFIG or Slurm describes a cluster already. Leave out --workers, or set TF_CONFIG to {}.")
    if (workers or 1) > 1 and not cluster.trusted_network:
        require_private_sockets()


def _attempt(command: Sequence[str], workers: Optional[int], cluster: ClusterOptions, signals: List[int]) -> _Ending:
    count = workers or 1
    with reserved_ports(count) as ports, contextlib.closing(ProcessGroup()) as group:
        for index in range(count):
            environment = {**os.environ, **cluster.environment(), "PYTHONUNBUFFERED": "1"}
            if workers:
                environment.update(_worker_environment(ports, index))
            group.start(command, environment, shares.share(shares.cores(), index, count))
        group.relay_output([f"[worker {index}] " if workers else "" for index in range(count)])
        return _wait(group.members, signals)


def _worker_environment(ports: Sequence[int], index: int) -> Dict[str, str]:
    environment = {"TF_CONFIG": layout.local_description(ports, index)}
    gpus = shares.gpus()
    own = shares.share(gpus, index, len(ports))
    if own:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    elif gpus:  # or the first worker on each would take all its memory
        environment.update(CUDA_VISIBLE_DEVICES=gpus[index % len(gpus)], TF_FORCE_GPU_ALLOW_GROWTH="true")
    return environment


def _wait(workers: Sequence[Any], signals: List[int]) -> _Ending:
    chief, passed_on = workers[0], 0
    while chief.poll() is None and not any(worker.poll() for worker in workers):
        if len(signals) > passed_on:
            chief.send_signal(signals[passed_on])
            passed_on += 1
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    ended = [_Ending(index, worker.returncode) for index, worker in enumerate(workers) if worker.poll() is not None]
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW
    while time.monotonic() < deadline and not signals and any(map(_is_running, workers)):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    if chief.returncode == 0:
        return _Ending(0, 0)
    # Of those that ended together, one that reports a loss is not its cause.
    return min((ending for ending in ended if ending.status), key=lambda ending: ending.status == WORKER_LOST)


def _is_running(worker: Any) -> bool:
    """Whether the process is alive and not stopped."""
    with contextlib.suppress(AttributeError, ChildProcessError):  # not every system has waitid; it has just ended
        if worker.poll() is None and os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
            return False
    return worker.poll() is None
