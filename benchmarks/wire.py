"""Cables that delay and lose frames, for kernels without netem. `benchmarks.network` runs this file as a program.

Each cable is two TAP devices, `hostN` and `portN`. A frame is held or lost on its way from a host, so it meets the
delay once between any two hosts. The program ends with its standard input.
"""

import collections
import contextlib
import fcntl
import os
import random
import select
import struct
import sys
import time
from typing import Deque, Tuple

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_LARGEST_FRAME = 1 << 16


def _tap(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return device


def _deliver(device: int, frame: bytes) -> None:
    with contextlib.suppress(OSError):  # the device is not up yet
        os.write(device, frame)


def carry(count: int, delay: float, loss: float) -> None:
    to_port = {_tap(f"host{index}"): _tap(f"port{index}") for index in range(count)}
    to_host = {port: host for host, port in to_port.items()}
    held: Deque[Tuple[float, int, bytes]] = collections.deque()
    chance = random.Random(0)
    print(flush=True)
    while True:
        timeout = max(held[0][0] - time.monotonic(), 0) if held else None
        for device in select.select([0, *to_port, *to_host], [], [], timeout)[0]:
            if device == 0:
                return
            frame = os.read(device, _LARGEST_FRAME)
            if device in to_host:
                _deliver(to_host[device], frame)
            elif chance.random() >= loss:
                held.append((time.monotonic() + delay, to_port[device], frame))
        while held and held[0][0] <= time.monotonic():
            _deliver(*held.popleft()[1:])


if __name__ == "__main__":
    carry(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
