"""Heartbeats to another process: whether it has started, when it last answered, and whether it is gone."""

import contextlib
import threading
import time
from typing import Any, Callable, Dict

from pipestages.cluster.layout import Task
from pipestages.cluster.mailbox import INTRODUCTION, NEWS, Mailbox
from pipestages.cluster.transport.routes import Routes
from pipestages.cluster.transport.tunnel import Untrusted
from pipestages.tfcompat import tf

INTERVAL = 0.25  # seconds between looks


def in_background(function: Callable[..., None], *arguments: Any, **keywords: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, kwargs=keywords, name="pipestages-watch", daemon=True)
    thread.start()
    return thread


class Peer:
    """Another process of the cluster, as this one sees it.

    Attributes:
        met: set once it has answered.
        gone: set once its process is known to have ended.
        untrusted: whether what listens in its place has failed to show the secret.
        silence: seconds since its last answer. Each answer resets it, and the watch counts it up.
    """

    def __init__(self, task: Task, routes: Routes, interval: float) -> None:
        self._interval = interval
        self.task, self._routes, self._mailbox = task, routes, Mailbox(task, f"grpc://{routes.address(task)}")
        self.met, self.gone = threading.Event(), threading.Event()
        self.silence, self.untrusted = 0.0, False
        self._listens, self._dismissed = threading.Event(), threading.Event()
        in_background(self._knock)
        self._pinger = in_background(self._ping)

    def await_answer(self) -> None:
        """Returns once it has answered a new ping; never, if it is lost."""
        self.met.wait()
        while not self._answers():
            time.sleep(INTERVAL)

    def introduction(self) -> Dict[str, Any]:
        """What it says of itself, once it has met all the others; never, if it is lost."""
        while True:
            with contextlib.suppress(tf.errors.OpError):
                return self._mailbox.take(INTRODUCTION)
            time.sleep(INTERVAL)

    def tell(self, **news: Any) -> None:
        with contextlib.suppress(tf.errors.OpError):  # its loss is for the watch to report
            self._mailbox.post(NEWS, **news)

    def stop_pinging(self, timeout: float = 0) -> None:
        self._dismissed.set()
        self._pinger.join(timeout)

    def _ping(self) -> None:
        self._listens.wait()  # gRPC would try at ever longer intervals
        while not self._dismissed.is_set():
            self._answers()
            self._dismissed.wait(self._interval if self.met.is_set() else INTERVAL)

    def _answers(self) -> bool:
        try:
            if self.met.is_set():
                self._mailbox.ping()
            else:
                self._mailbox.open()
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.AbortedError) and self.met.is_set():
                self.gone.set()
            return False
        self.silence = 0.0
        self.met.set()
        return True

    def _knock(self) -> None:
        """TensorFlow retries a closed port as it would a slow one. The system knows at once that a process is dead."""
        while not self.gone.is_set():
            try:
                self._routes.knock(self.task)
                self.untrusted = False
                self._listens.set()
            except Untrusted:
                if not self.untrusted:
                    self.silence, self.untrusted = 0.0, True
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) and self._listens.is_set():
                    self.gone.set()
            time.sleep(self._interval if self._listens.is_set() else INTERVAL)
