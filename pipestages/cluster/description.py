"""The description of a cluster: its workers, with their addresses and devices."""

from dataclasses import dataclass
from typing import Tuple


@dataclass(frozen=True)
class Worker:
    """One process of a cluster.

    Attributes:
        name: as in device names, such as "/job:worker/replica:0/task:1".
        devices: the full names of the devices for stages: its GPUs, or else its CPU.
        cores: how many it may use.
    """

    name: str
    address: str
    devices: Tuple[str, ...]
    cores: int


@dataclass(frozen=True)
class Cluster:
    """The processes that run one program. The first is the chief, which builds the graph and runs the sessions.

    Attributes:
        target: what a session connects to.
    """

    target: str
    workers: Tuple[Worker, ...]

    @property
    def host(self) -> str:
        """The chief's CPU: the only device that is sure to see the program's files and Python functions."""
        return f"{self.workers[0].name}/device:CPU:0"
