"""The user's private folder, where each worker on this machine has a Unix socket."""

import contextlib
import os
import socket
import stat
import tempfile

from pipestages.base.machine import digest
from pipestages.cluster.layout import Task
from pipestages.errors import UserError

_SECONDS_TO_CONNECT = 5


class SocketFolder:
    """Workers find each other there by their addresses, whoever started them."""

    def __init__(self) -> None:
        self.path = os.path.join(tempfile.gettempdir(), f"pipestages-{os.geteuid()}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        # Through the descriptor, paths stay within a socket's 107 bytes, and nobody can swap the folder once checked.
        self.descriptor = os.open(self.path, os.O_PATH | os.O_NOFOLLOW)
        status = os.fstat(self.descriptor)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
            os.close(self.descriptor)
            raise UserError(
                f"{self.path} is to hold the workers' sockets, but it is not a folder that only you can enter. "
                "Remove it, or set TMPDIR to another folder."
            )

    def socket_of(self, task: Task) -> str:
        """A path for this process, and for a child that inherits `descriptor`. Machines may share the folder."""
        return f"/proc/self/fd/{self.descriptor}/{digest(socket.gethostname(), task.address)}"

    def listen(self, task: Task) -> socket.socket:
        """Nobody finds the socket until it is published."""
        for path in (self._unpublished(task), self.socket_of(task)):  # in the order that a socket has them
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), _connected(path):
                raise UserError(f"Another of your workers has the port {task.port}. Is an earlier run still going?")
        self.remove(task)  # left by a worker that was killed
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._unpublished(task))
        listener.listen(socket.SOMAXCONN)
        return listener

    def publish(self, task: Task) -> None:
        os.rename(self._unpublished(task), self.socket_of(task))

    def connect(self, task: Task) -> socket.socket:
        return _connected(self.socket_of(task))

    def refresh(self, task: Task) -> None:
        """Cleaners of temporary folders remove what has not been touched for some days."""
        with contextlib.suppress(OSError):
            os.utime(self.socket_of(task))

    def remove(self, task: Task) -> None:
        for path in (self.socket_of(task), self._unpublished(task)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _unpublished(self, task: Task) -> str:
        return f"{self.socket_of(task)}.new"


def _connected(path: str) -> socket.socket:
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(_SECONDS_TO_CONNECT)
        connection.connect(path)
        stack.pop_all()
    return connection
