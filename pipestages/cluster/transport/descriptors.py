"""Puts a Unix socket in the place of a TCP socket that gRPC is using.

TensorFlow listens and connects by TCP only, and takes no credentials. gRPC itself reads and writes any stream socket,
and knows it only by its number and by its entries in epoll sets. So both are moved to another socket. Linux only.
"""

import contextlib
import ctypes
import errno
import functools
import os
import platform
import re
import select
import socket
import struct
import sys
from pathlib import Path
from typing import Iterator, List, Optional, Tuple

_EPOLL_ADD = 1
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")
_EPOLL_ENTRY = re.compile(r"tfd:\s*(\d+) events:\s*(\w+) data:\s*(\w+)\s+pos:\d+ ino:(\w+)")
_SECONDS_TO_DRAIN = 10
_SEND_BUFFER = 4 << 20  # bytes; the system may grant fewer

Address = Tuple[str, int]


def is_supported() -> bool:
    """Whether the system shows the entries of an epoll set, as Linux does from 4.13."""
    if not sys.platform.startswith("linux"):
        return False
    with contextlib.suppress(OSError), select.epoll() as epoll, socket.socket(socket.AF_UNIX) as trial:
        epoll.register(trial)
        return any(_epoll_entries(trial.fileno(), os.fstat(trial.fileno()).st_ino))
    return False


def close_port(port: int, listener: socket.socket) -> bool:
    """Makes those in this process who listen on `port` of every interface accept from `listener` instead."""
    found = [number for number in _open("socket:") if _address(number) in (("0.0.0.0", port), ("::", port))]
    for number in found:
        with socket.socket(fileno=os.dup(number)) as earlier:
            _replace(number, listener)
            earlier.shutdown(socket.SHUT_RDWR)  # also for a thread that is polling it, and for a fork
    return bool(found)


def widen_accepted(listener_name: str) -> None:
    """Lets a whole tensor wait in each Unix socket accepted under that name. In parts, each takes two wake-ups."""
    for number in _open("socket:"):
        if _raw_address(number)[2:].rstrip(b"\0") == os.fsencode(listener_name):
            size = ctypes.c_int(_SEND_BUFFER)
            _libc().setsockopt(number, socket.SOL_SOCKET, socket.SO_SNDBUF, ctypes.byref(size), ctypes.sizeof(size))


def find_caller(connection: socket.socket) -> Optional[int]:
    """The other end of an accepted TCP connection, if that is a socket of this process."""
    ends = connection.getpeername(), connection.getsockname()
    return next((number for number in _open("socket:") if (_address(number), _address(number, "peer")) == ends), None)


def redirect(connection: socket.socket, target: socket.socket) -> None:
    """Makes the caller of `connection` talk to `target` directly, beginning with what it has sent so far."""
    pause, other_end = socket.socketpair()
    with other_end, pause:
        pause.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:  # a full socket makes the caller wait, so that its earlier bytes stay ahead of its later ones
                pause.send(bytes(1 << 16))
        connection.settimeout(_SECONDS_TO_DRAIN)
        connection.recv(1, socket.MSG_PEEK)  # by now the caller has set its socket up
        number = find_caller(connection)
        if number is None:
            return
        _replace(number, pause)
        target.settimeout(_SECONDS_TO_DRAIN)
        for sent in iter(lambda: connection.recv(1 << 16), b""):
            target.sendall(sent)
        if os.path.sameopenfile(number, pause.fileno()):  # or else the caller has given up meanwhile
            _replace(number, target)


def _replace(number: int, new: socket.socket) -> None:
    new.setblocking(False)
    earlier = os.dup(number)  # which keeps its epoll entries until they are copied, however late they were made
    try:
        os.dup2(new.fileno(), number, inheritable=False)
        for epoll, event in _epoll_entries(number, os.fstat(earlier).st_ino):
            if _libc().epoll_ctl(epoll, _EPOLL_ADD, number, event) and ctypes.get_errno() != errno.EEXIST:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(earlier)


def _epoll_entries(number: int, inode: int) -> Iterator[Tuple[int, bytes]]:
    for epoll in _open("anon_inode:[eventpoll]"):
        with contextlib.suppress(FileNotFoundError):
            for watched, events, data, node in _EPOLL_ENTRY.findall(Path(f"/proc/self/fdinfo/{epoll}").read_text()):
                if (int(watched), int(node, 16)) == (number, inode):
                    yield epoll, _EPOLL_EVENT.pack(int(events, 16), int(data, 16))


def _open(kind: str) -> List[int]:
    numbers = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed since the listing
            if os.readlink(f"/proc/self/fd/{name}").startswith(kind):
                numbers.append(int(name))
    return numbers


def _raw_address(number: int, end: str = "sock") -> bytes:
    """All zero if there is none. Asks the C library, since Python may change the mode of a socket that it wraps."""
    raw = ctypes.create_string_buffer(128)
    getattr(_libc(), f"get{end}name")(number, raw, ctypes.byref(ctypes.c_uint32(len(raw))))
    return raw.raw


def _address(number: int, end: str = "sock") -> Optional[Address]:
    raw = _raw_address(number, end)
    (family,), (port,) = struct.unpack_from("H", raw, 0), struct.unpack_from("!H", raw, 2)
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host = socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24])
    return host.replace("::ffff:", ""), port


@functools.lru_cache(maxsize=None)
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
