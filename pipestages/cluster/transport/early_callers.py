"""Whether anyone used a server's TCP port between its opening, when the server is made, and its closing soon after.

The server has not been started by then, so it has run nothing. But it would run what is waiting for it.
"""

import contextlib
import ctypes
import json
import re
from pathlib import Path

from pipestages.cluster.ports import bound_everywhere


def anyone_called(port: int) -> bool:
    """For the server that this process made last, once its port is closed."""
    try:
        bound_everywhere(port, reuse=False).close()
    except OSError:  # a connection that was accepted still holds the port
        return True
    return _calls_begun() > 0


def _calls_begun() -> int:
    """Counts calls whose connection has gone too. An older gRPC hides this, and accepts none so early."""
    for library in sorted(set(re.findall(r"/.*/libtensorflow_framework\.so.*", Path("/proc/self/maps").read_text()))):
        with contextlib.suppress(OSError, AttributeError):
            describe = ctypes.CDLL(library).grpc_channelz_get_servers
            describe.restype = ctypes.c_char_p
            servers = json.loads(describe(ctypes.c_ssize_t(0))).get("server", [])
            return sum(int(server.get("data", {}).get("callsStarted", 0)) for server in servers[-1:])
    return 0
