"""TCP ports and addresses."""

import contextlib
import ipaddress
import socket
from typing import Iterator, List, Tuple

from pipestages.errors import UserError


@contextlib.contextmanager
def reserved_ports(count: int) -> Iterator[List[int]]:
    """Free ports that the system hands to nobody else meanwhile. A server can still listen on them."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def knock(endpoint: Tuple[str, int]) -> None:
    socket.create_connection(endpoint, timeout=5).close()


def bound_everywhere(port: int, reuse: bool) -> socket.socket:
    """A socket on every interface, for IPv6 too if the system has it. With `reuse`, old connections are no obstacle."""
    with contextlib.ExitStack() as stack:
        try:
            holder = stack.enter_context(socket.socket(socket.AF_INET6))
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        except OSError:
            holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, int(reuse))
        holder.bind(("", port))
        stack.pop_all()
    return holder


def port_in_use(port: int) -> UserError:
    return UserError(f"Cannot listen on port {port}. Is another program, or an earlier run, using it?")
