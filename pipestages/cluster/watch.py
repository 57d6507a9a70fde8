"""Every process watches every other, and ends with a message once one is lost.

A process that ends for a known reason first posts that to all the others. So of two reasons, the first in a mailbox is
the cause, and one loss is not blamed on those who left because of it.
"""

import os
import sys
import threading
import time
from typing import List, NoReturn, Optional

from pipestages.cluster.exits import WORKER_LOST, exit_now, say
from pipestages.cluster.layout import Layout
from pipestages.cluster.mailbox import NEWS, Mailbox
from pipestages.cluster.options import ClusterOptions
from pipestages.cluster.peer import INTERVAL, Peer, in_background
from pipestages.cluster.transport.routes import Routes

# Shares of a timeout: for silence, and for news of the cause to arrive after it.
_PATIENCE, _GRACE = 0.8, 0.08
_SECONDS_TO_TELL = 10  # the error is out by then, and to leave unheard would look like a second death
_SECONDS_UNTRUSTED = 3  # for the other side to find out too


class Watch:
    def __init__(self, layout: Layout, routes: Routes, mailbox: Mailbox, options: ClusterOptions) -> None:
        # Each heartbeat costs some milliseconds of a core. So there is one a second in all, if the timeout allows.
        interval = max(min(len(layout.tasks) - 1, options.worker_timeout * _GRACE), INTERVAL)
        self.peers = [Peer(task, routes, interval) for task in layout.tasks if task != layout.own]
        self._mailbox, self._options = mailbox, options
        self._status, self._over, self._abandoning = 0, threading.Event(), threading.Lock()
        self._reader = in_background(self._read)
        in_background(self._judge)

    def roll_call(self) -> None:
        """Returns once all the others have answered. If one does not, the process ends meanwhile."""
        for peer in self.peers:
            peer.await_answer()

    def dismiss(self, status: int) -> None:
        """For the chief: lets the others end with `status`."""
        self.roll_call()  # The chief may be ending because one of them has, and then that is the news.
        for peer in self.peers:
            peer.tell(status=status)
        self._mailbox.post(NEWS, status=status)
        # A thread that comes back from TensorFlow while Python shuts down would abort the process.
        self._reader.join()
        for peer in self.peers:
            peer.stop_pinging(self._options.worker_timeout)

    def await_dismissal(self) -> int:
        """For the others: the chief's exit status."""
        while not self._over.wait(INTERVAL):  # in turns, since a signal to another thread wakes nobody
            pass
        for peer in self.peers:
            peer.stop_pinging()
        # To leave before the chief has told everyone would look like a death.
        self.peers[0].gone.wait(self._options.worker_timeout * _PATIENCE)
        return self._status

    def _read(self) -> None:
        while not self._over.is_set():
            news = self._mailbox.take(NEWS)
            if "signal" in news:
                os.kill(os.getpid(), news["signal"])
            elif "loss" in news:
                self._abandon(**news)
            else:
                self._status = news["status"]
                self._over.set()

    def _judge(self) -> None:
        lost: List[Peer] = []
        while not any(peer.gone.is_set() or peer.silence >= self._patience(peer) for peer in lost):
            start = time.monotonic()
            if self._over.wait(INTERVAL):
                return
            # A pause of this process, such as Ctrl-Z on them all, is no silence of the others.
            elapsed = min(time.monotonic() - start, 4 * INTERVAL)
            for peer in self.peers:
                peer.silence += elapsed
            lost = [peer for peer in self.peers if self._symptom(peer)]
        loss = " ".join(f"{peer.task} {self._symptom(peer) or 'was slow to answer.'}" for peer in lost)
        names = [peer.task.name for peer in lost]
        in_background(self._mailbox.post, NEWS, loss=loss, names=names)
        if not self._over.wait(self._options.worker_timeout * _GRACE):
            self._abandon(loss, names)

    def _patience(self, peer: Peer) -> float:
        if peer.untrusted:
            return _SECONDS_UNTRUSTED
        return _PATIENCE * (self._options.worker_timeout if peer.met.is_set() else self._options.start_timeout)

    def _symptom(self, peer: Peer) -> Optional[str]:
        """Those who are halfway to being lost are named too, since they may be why another has left."""
        if peer.gone.is_set():
            return "has died. Its own output may say why."
        if peer.untrusted:
            return "does not hold this worker's secret. Give every host the same file, or all --trusted-network."
        if peer.silence < self._patience(peer) / 2:
            return None
        if peer.met.is_set():
            return f"has not answered for {peer.silence:.0f} s: it hangs, or is cut off. See --worker-timeout."
        return f"has not started within {peer.silence:.0f} s, or cannot be reached. See --start-timeout."

    def _abandon(self, loss: str, names: List[str]) -> NoReturn:
        with self._abandoning:
            say(loss, sys.stderr)
            deadline = time.monotonic() + _SECONDS_TO_TELL
            others = [peer for peer in self.peers if peer.met.is_set() and peer.task.name not in names]
            for peer, telling in [(peer, in_background(peer.tell, loss=loss, names=names)) for peer in others]:
                while telling.is_alive() and not peer.gone.is_set() and time.monotonic() < deadline:
                    telling.join(0.02)
            exit_now(WORKER_LOST)
