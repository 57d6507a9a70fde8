"""The two ways to connect a cluster: privately, which is the default, and over open ports."""

import contextlib
import selectors
import socket
import threading
from typing import Optional, Union

from pipestages.cluster.layout import Layout, Task
from pipestages.cluster.options import ClusterOptions
from pipestages.cluster.ports import bound_everywhere, is_loopback, knock, port_in_use
from pipestages.cluster.transport import descriptors
from pipestages.cluster.transport.early_callers import anyone_called
from pipestages.cluster.transport.folder import SocketFolder
from pipestages.cluster.transport.secret import find_secret
from pipestages.cluster.transport.tunnel import Tunnel
from pipestages.errors import UserError

_SECONDS_BETWEEN_REFRESHES = 2


class OpenRoutes:
    """TensorFlow's own ports, which serve whoever reaches them."""

    def address(self, task: Task) -> str:
        """What TensorFlow is told of `task`."""
        return task.address

    def adopt(self, port: int) -> None:
        """Called between making this task's server, which listens on `port`, and starting it."""

    def knock(self, task: Task) -> None:
        """Raises `ConnectionRefusedError` if no process is in the task's place, and another `OSError` if in doubt."""
        knock(task.endpoint)

    def close(self) -> None:
        """Called as the process ends."""


class PrivateRoutes:
    """The server listens on a Unix socket in a private folder, and other hosts reach that through a tunnel.

    TensorFlow is told that each other task is at a port of this process. When gRPC calls there, its socket is replaced
    by one that is connected to the task, so that on one machine nothing stands between two workers. A caller from any
    other process is hung up on, unheard.
    """

    def __init__(self, layout: Layout, secret_file: Optional[str] = None) -> None:
        require_private_sockets()
        self._own, self._is_one_machine = layout.own, all(is_loopback(task.host) for task in layout.tasks)
        self._secret = None if self._is_one_machine else find_secret(secret_file)
        self._folder = SocketFolder()
        self._listener = self._folder.listen(layout.own)
        self._tunnel: Optional[Tunnel] = None
        host = _loopback_host(layout.tasks.index(layout.own))
        self._entrances = {task: _listening_on(host) for task in layout.tasks if task != layout.own}

    def address(self, task: Task) -> str:
        return "localhost:0" if task == self._own else "{}:{}".format(*self._entrances[task].getsockname())

    def adopt(self, port: int) -> None:
        with self._listener:
            name = self._listener.getsockname()
            if not descriptors.close_port(port, self._listener):
                raise _refusal(f"the socket that listens on port {port} was not found")
        if anyone_called(port):
            raise UserError(f"Someone connected to port {port} as it opened, so the server was not started. Try again.")
        self._folder.publish(self._own)  # only now, or another worker's first call could be taken for a stranger's
        if self._secret:
            self._tunnel = Tunnel(self._secret, _public_listener(self._own.port), self._folder, self._own)
        threading.Thread(target=self._tend, args=[name], name="pipestages-routes", daemon=True).start()

    def knock(self, task: Task) -> None:
        connection = self._connect_nearby(task)
        if connection:
            connection.close()
        elif self._tunnel:
            self._tunnel.knock(task)

    def close(self) -> None:
        self._folder.remove(self._own)

    def _connect_nearby(self, task: Task) -> Optional[socket.socket]:
        """None if the way is through the tunnel. Containers on one host may well have a folder each."""
        if self._is_one_machine or task.host == self._own.host:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return self._folder.connect(task)
        if self._tunnel is None:
            raise ConnectionRefusedError(f"{task} has no socket in {self._folder.path}")
        return None

    def _tend(self, listener_name: str) -> None:
        """Redirects gRPC's calls, and looks after the server's sockets in between."""
        selector = selectors.DefaultSelector()
        for task, entrance in self._entrances.items():
            selector.register(entrance, selectors.EVENT_READ, task)
        while True:
            self._folder.refresh(self._own)
            with contextlib.suppress(OSError):  # out of descriptors, for the moment
                descriptors.widen_accepted(listener_name)  # gRPC does not say when it has accepted one
            for key, _ in selector.select(_SECONDS_BETWEEN_REFRESHES):
                with contextlib.suppress(OSError), self._entrances[key.data].accept()[0] as call:  # gRPC calls again
                    if descriptors.find_caller(call) is not None:
                        with self._connect(key.data) as target:
                            descriptors.redirect(call, target)

    def _connect(self, task: Task) -> socket.socket:
        connection = self._connect_nearby(task)
        if connection:
            return connection
        assert self._tunnel
        return self._tunnel.connect(task)


Routes = Union[OpenRoutes, PrivateRoutes]


def choose_routes(layout: Layout, options: ClusterOptions) -> Routes:
    return OpenRoutes() if options.trusted_network else PrivateRoutes(layout, options.secret_file)


def require_private_sockets() -> None:
    """Refuses a system on which `PrivateRoutes` cannot work, before any port is open."""
    if not descriptors.is_supported():
        raise _refusal("that needs Linux 4.13 or later, with /proc")


def _loopback_host(index: int) -> str:
    """Each task has its own, since many tasks on one machine would use up the ports of one."""
    return f"127.0.{index // 250}.{index % 250 + 1}"


def _listening_on(host: str) -> socket.socket:
    listener = socket.socket()
    listener.bind((host, 0))
    listener.listen()
    listener.setblocking(False)
    return listener


def _public_listener(port: int) -> socket.socket:
    """On every interface, since a host's name may stand for an address that it does not have, as a service's does."""
    try:
        listener = bound_everywhere(port, reuse=True)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        raise port_in_use(port) from None
    return listener


def _refusal(reason: str) -> UserError:
    return UserError(
        f"TensorFlow's servers run whatever they are sent, and others cannot be kept from them here: {reason}. If you "
        "trust everyone who can reach this machine, give --trusted-network, or set PIPESTAGES_TRUSTED_NETWORK=1."
    )
