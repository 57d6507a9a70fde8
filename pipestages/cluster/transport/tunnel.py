"""A worker's handle on its relay: the only way in from other hosts, and the way out to them."""

import array
import json
import socket
import ssl
import subprocess
import sys
from typing import Set

from pipestages.cluster.layout import Task
from pipestages.cluster.ports import knock
from pipestages.cluster.transport import relay
from pipestages.cluster.transport.folder import SocketFolder


class Untrusted(OSError):
    """Something listens at a task's address, but does not prove that it holds the secret."""


class Tunnel:
    """Starts the relay, which takes `listener` over and passes callers on to the socket of `own`."""

    def __init__(self, secret: str, listener: socket.socket, folder: SocketFolder, own: Task) -> None:
        self._credentials = relay.Credentials(secret)
        self._proven: Set[Task] = set()
        self._control, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.setblocking(True)
        arguments = [secret, folder.socket_of(own), str(int(listener.family)), str(listener.fileno())]
        with far_end, listener:
            self._process = subprocess.Popen(
                [sys.executable, "-I", relay.__file__, *arguments],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno(), folder.descriptor],
            )
        if self._control.recv(len(relay.READY)) != relay.READY:
            raise OSError(f"The relay to other hosts ended as it started, with status {self._process.wait()}.")

    def connect(self, task: Task) -> socket.socket:
        """Returns at once. The socket reaches its end if `task` cannot be reached, or is not trusted."""
        near_end, far_end = socket.socketpair()
        with far_end:
            attached = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [far_end.fileno()])
            self._control.sendmsg([json.dumps(task.endpoint).encode()], [attached])
        return near_end

    def knock(self, task: Task) -> None:
        """The first knock that is answered checks the secret too, so that a wrong one can be named."""
        if task in self._proven:
            return knock(task.endpoint)
        try:
            self._credentials.call(task.endpoint).close()
        except ssl.SSLError as error:
            if "EOF" in str(error):  # it hung up, as one does that is ending
                raise
            raise Untrusted(error.reason) from None
        self._proven.add(task)
