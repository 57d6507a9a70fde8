"""This process's TensorFlow server."""

import os
from typing import Dict, List

from pipestages.base.machine import cores
from pipestages.cluster import recipes
from pipestages.cluster.layout import Layout
from pipestages.cluster.ports import port_in_use
from pipestages.cluster.transport.routes import Routes
from pipestages.tfcompat import tf

_servers: List[tf.train.Server] = []  # TensorFlow cannot stop one, so each lives as long as the process


def start_server(layout: Layout, routes: Routes) -> str:
    """Starts the server of this process's task, and returns the target by which its own sessions reach it."""
    jobs: Dict[str, List[str]] = {}
    for task in layout.tasks:
        jobs.setdefault(task.job, []).append(routes.address(task))
    _bypass_proxies(sorted({routes.address(task).rpartition(":")[0] for task in layout.tasks}))
    # A server's thread pools are fixed when it starts, whatever its sessions ask for.
    config = tf.ConfigProto(intra_op_parallelism_threads=cores(), inter_op_parallelism_threads=max(cores(), 2))
    config.experimental.disable_thread_spinning = cores() == 1  # the idle thread would take the core from the other
    config.experimental.collective_group_leader = layout.tasks[0].name
    try:
        server = tf.distribute.Server(jobs, layout.own.job, layout.own.index, "grpc", config, start=False)
    except tf.errors.UnknownError:
        raise port_in_use(layout.own.port) from None
    _servers.append(server)
    recipes.serve()
    target = tf.compat.as_str(server.target)
    routes.adopt(int(target.rpartition(":")[2]))
    server.start()
    return target


def _bypass_proxies(hosts: List[str]) -> None:
    """gRPC would send the workers' traffic to a web proxy, even that for loopback."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        name = "no_grpc_proxy" if "no_grpc_proxy" in os.environ else "no_proxy"
        before = os.environ.get(name) or os.environ.get(name.upper())
        os.environ[name] = ",".join(filter(None, [before, "localhost", *(host.strip("[]") for host in hosts)]))
