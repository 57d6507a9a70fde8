"""Processes that cannot outlive this one, with their output labelled."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from typing import IO, Any, List, Mapping, Optional, Sequence

# It leads the group, and ends it once nobody holds its input open. That needs no help from a launcher that was killed.
_KEEPER = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
_SECONDS_FOR_LAST_LINES = 5


class ProcessGroup:
    """A group of processes. Closing it kills them and their children. A terminal's Ctrl-C does not reach them."""

    def __init__(self) -> None:
        self.members: List[Any] = []
        self._relays: List[threading.Thread] = []
        self._writing = threading.Lock()
        self._keeper = subprocess.Popen(
            _KEEPER, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, preexec_fn=_lead
        )

    def start(self, command: Sequence[str], environment: Mapping[str, str], cores: Optional[Sequence[int]]) -> None:
        def prepare() -> None:
            os.setpgid(0, self._keeper.pid)
            if cores:
                os.sched_setaffinity(0, cores)

        pipe = subprocess.PIPE
        self.members.append(
            subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, preexec_fn=prepare
            )
        )

    def relay_output(self, labels: Sequence[str]) -> None:
        """Copies the members' output to ours. Call it after the last `start`, since forking with threads is unsafe."""
        for member, label in zip(self.members, labels):
            for source, sink in ((member.stdout, sys.stdout), (member.stderr, sys.stderr)):
                self._relays.append(threading.Thread(target=self._relay, args=(source, sink, label), daemon=True))
                self._relays[-1].start()

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.communicate()
        for member in self.members:
            member.kill()  # in case it has left the group
            member.wait()
        for relay in self._relays:
            relay.join(_SECONDS_FOR_LAST_LINES)

    def _relay(self, source: IO[bytes], sink: IO[str], label: str) -> None:
        with source:
            for line in source:
                text = label + line.decode("utf-8", "replace").rstrip("\r\n") + "\n"
                encoding = getattr(sink, "encoding", None) or "utf-8"
                # A closed pipe under the log must not stop the workers.
                with self._writing, contextlib.suppress(OSError):
                    sink.write(text.encode(encoding, "replace").decode(encoding))
                    sink.flush()


def _lead() -> None:
    os.setpgid(0, 0)
    # The system sends SIGHUP to a group that loses its parent while a member is stopped.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
