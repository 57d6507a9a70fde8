"""Starts this process's part in a cluster. Only the chief goes on with the program."""

import signal
import sys
import threading
from typing import Callable, NoReturn, Tuple

from pipestages.base.machine import cores
from pipestages.cluster.description import Cluster, Worker
from pipestages.cluster.exits import at_any_exit, exit_now, say
from pipestages.cluster.layout import Layout
from pipestages.cluster.mailbox import INTRODUCTION, Mailbox
from pipestages.cluster.options import ClusterOptions
from pipestages.cluster.peer import in_background
from pipestages.cluster.server import start_server
from pipestages.cluster.transport.routes import choose_routes
from pipestages.cluster.watch import Watch


def join(layout: Layout, options: ClusterOptions) -> Tuple[Cluster, Callable[[int], None]]:
    """On the chief, the cluster and the function that dismisses it with an exit status."""
    own = layout.own
    routes = choose_routes(layout, options)
    at_any_exit(routes.close)
    target = start_server(layout, routes)
    mailbox = Mailbox(own, target)
    mailbox.open()
    devices = mailbox.devices()
    watch = Watch(layout, routes, mailbox, options)
    watch.roll_call()
    if own != layout.tasks[0]:
        _pass_on_signals(watch)
        mailbox.post(INTRODUCTION, devices=devices, cores=cores())
        _serve(watch)
    workers = [Worker(own.name, own.address, devices, cores())]
    for peer in watch.peers:
        about = peer.introduction()
        workers.append(Worker(peer.task.name, peer.task.address, tuple(about["devices"]), about["cores"]))
    return Cluster(target, tuple(workers)), watch.dismiss


def _pass_on_signals(watch: Watch) -> None:
    """A scheduler signals every task, or just the one that it evicts. The chief needs them all to save."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: in_background(watch.peers[0].tell, signal=int(number)))


def _serve(watch: Watch) -> NoReturn:
    status = watch.await_dismissal()
    if status:
        say(f"The chief, {watch.peers[0].task}, ended with status {status}.", sys.stdout)
    exit_now(status)
