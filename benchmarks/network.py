"""Hosts made of network namespaces and joined by a bridge, for tests and benchmarks. None can reach a real network.

It needs `unshare`, `nsenter` and `ip`, and a kernel that lets users make namespaces, but no privilege. The hosts share
this machine's files and cores.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, List, NamedTuple, Sequence

PORT = 2222
_SEARCHED = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


class Unavailable(RuntimeError):
    """This machine lacks something, or refuses it."""


class Traffic(NamedTuple):
    """A host's bytes so far, with headers."""

    sent: int
    received: int


class Network:
    """Its namespaces end with `close`, or with this process, once no program runs in them.

    Args:
        count: the number of hosts, up to 250.
        delay: the seconds that a frame takes from any host to any other, one way.
        loss: the share of frames that are lost. With it or `delay`, frames pass through a process, at some cost.
        mtu: the largest packet. Large ones keep that process cheap.
    """

    def __init__(self, count: int, delay: float = 0, loss: float = 0, mtu: int = 65000) -> None:
        self.addresses = [f"192.0.2.{index + 1}" for index in range(count)]
        with contextlib.ExitStack() as self._stack:
            self._switch = self._hold(["unshare", "--user", "--map-root-user", "--net"])
            self.pids = [self._hold([*_entry(self._switch), "unshare", "--net"]) for _ in range(count)]
            if delay or loss:
                wire = [sys.executable, "-I", str(Path(__file__).with_name("wire.py")), count, delay, loss]
                self._start([*_entry(self._switch), *map(str, wire)])
            else:
                _ip(self._switch, [f"link add name host{n} type veth peer name port{n}" for n in range(count)])
            _ip(self._switch, [f"link add name {bridge} up type bridge" for bridge in ("joined", "apart")])
            for index in range(count):
                self._plug_in(index, mtu)
            self._stack = self._stack.pop_all()

    def command(self, host: int, command: Sequence[str]) -> List[str]:
        """The command line that runs `command` on a host, under the process id that `Popen` gives."""
        return [*_entry(self.pids[host]), *command]

    def tf_config(self, host: int) -> str:
        """The TF_CONFIG of a cluster with one worker on each host."""
        cluster = {"worker": [f"{address}:{PORT}" for address in self.addresses]}
        return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": host}})

    def partition(self, *hosts: int) -> None:
        """From now on these hosts reach only each other. Frames to the rest vanish, and nobody is told."""
        bridges = ["apart" if index in hosts else "joined" for index in range(len(self.pids))]
        _ip(self._switch, [f"link set dev port{index} master {bridge}" for index, bridge in enumerate(bridges)])

    def heal(self) -> None:
        self.partition()

    def traffic(self, host: int) -> Traffic:
        counts = Path(f"/proc/{self.pids[host]}/net/dev").read_text().partition("eth0:")[2].split()
        return Traffic(int(counts[8]), int(counts[0]))

    def retransmissions(self, host: int) -> int:
        """The TCP segments that a host has had to send again."""
        lines = Path(f"/proc/{self.pids[host]}/net/snmp").read_text().splitlines()
        names, counts = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(counts[names.index("RetransSegs")])

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _plug_in(self, index: int, mtu: int) -> None:
        port = f"link set dev port{index} mtu {mtu} master joined up"
        _ip(self._switch, [port, f"link set dev host{index} netns {self.pids[index]} name eth0"])
        address = f"address add {self.addresses[index]}/24 dev eth0"
        _ip(self.pids[index], ["link set dev lo up", address, f"link set dev eth0 mtu {mtu} up"])

    def _hold(self, command: Sequence[str]) -> int:
        """A process that keeps a new namespace alive."""
        return self._start([*command, "sh", "-c", "echo; read line"])

    def _start(self, command: Sequence[str]) -> int:
        """For a program that prints a line once it is ready, and ends with its input."""
        pipe = subprocess.PIPE
        try:
            process: Any = self._stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe))
        except FileNotFoundError:
            raise Unavailable(f"{command[0]} is not installed") from None
        self._stack.callback(process.kill)
        if not process.stdout.readline():
            raise Unavailable(process.stderr.read().decode().strip().rpartition("\n")[2])
        return process.pid


def enter(pid: int) -> None:
    """Moves this process to the host that has `pid` in `Network.pids`. It must have no other thread yet."""
    for kind in ("user", "net"):
        with open(f"/proc/{pid}/ns/{kind}", "rb") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"setns: {os.strerror(ctypes.get_errno())}")


def _entry(pid: int) -> List[str]:
    return ["nsenter", "--target", str(pid), "--user", "--net", "--preserve-credentials"]


def _ip(pid: int, commands: Sequence[str]) -> None:
    script, variables = "\n".join([*commands, ""]).encode(), {**os.environ, "PATH": _SEARCHED}
    run = subprocess.run([*_entry(pid), "ip", "-batch", "-"], input=script, stderr=subprocess.PIPE, env=variables)
    if run.returncode:
        raise Unavailable(" ".join(run.stderr.decode().split()))
