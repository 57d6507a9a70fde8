"""Keeps other machines away from a server that listens on every interface.

TensorFlow opens its port when a server is made, and serves only once it is started. In between, the listening socket is
tied to the loopback interface, and the kernel is asked whether anyone from outside got in first.
"""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path
from typing import Iterator, List, NamedTuple, Set

from pipestages.errors import UserError

_LISTENING = "0A"


class _Socket(NamedTuple):
    peer: str
    state: str
    inode: str


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def require_confinement() -> None:
    """Refuses a system on which `confine` cannot work, before any port is open."""
    try:
        with socket.socket() as trial:
            _tie_to_loopback(trial)
        Path("/proc/net/tcp").stat()
    except OSError as error:
        raise _refusal(f"that needs Linux 5.7 or later ({error.strerror})") from None


def confine(port: int) -> None:
    """Makes this process's listeners on `port` answer this machine only."""
    inodes = {entry.inode for entry in _sockets(port) if entry.state == _LISTENING}
    descriptors = list(_descriptors({f"socket:[{inode}]" for inode in inodes}))
    if not inodes or len(descriptors) < len(inodes):
        raise _refusal(f"the socket that listens on port {port} was not found")
    for descriptor in descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            _tie_to_loopback(listener)
    for entry in _sockets(port):
        if entry.state != _LISTENING and not is_loopback(entry.peer):
            raise UserError(f"{entry.peer} connected to port {port} as it opened, so the server was not started.")


def _tie_to_loopback(listener: socket.socket) -> None:
    if not sys.platform.startswith("linux"):
        raise OSError(0, f"this is {sys.platform}")
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _sockets(port: int) -> List[_Socket]:
    """The TCP sockets whose own port is `port`, half-open and not yet accepted ones included."""
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [_Socket(_host(row[2]), row[3], row[9]) for row in rows if row[1].endswith(f":{port:04X}")]


def _host(address: str) -> str:
    """The kernel prints a host as 32-bit words, each in the processor's byte order."""
    digits = address.partition(":")[0]
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))


def _descriptors(targets: Set[str]) -> Iterator[int]:
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed since the listing
            if os.readlink(f"/proc/self/fd/{name}") in targets:
                yield int(name)


def _refusal(reason: str) -> UserError:
    return UserError(
        f"TensorFlow's servers run whatever they are sent, and cannot be kept to this machine here: {reason}. "
        "If you trust everyone who can reach it, give --trusted-network, or set PIPESTAGES_TRUSTED_NETWORK=1."
    )
