"""Ports for servers on this machine."""

import contextlib
import socket
from typing import Iterator, List


@contextlib.contextmanager
def reserved_ports(count: int) -> Iterator[List[int]]:
    """Free ports that the system hands to nobody else meanwhile. A server can still listen on them."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]
