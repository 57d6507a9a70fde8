"""Four servers inside the test process, which talk to each other by gRPC as separate machines would."""

import functools

from pipestages import cluster
from pipestages.cluster.exits import at_any_exit
from pipestages.cluster.layout import Layout, Task
from pipestages.cluster.ports import reserved_ports
from pipestages.cluster.server import start_server
from pipestages.cluster.transport.routes import PrivateRoutes

NAMES = [f"/job:worker/replica:0/task:{index}" for index in range(4)]
DEVICES = [f"{name}/device:CPU:0" for name in NAMES]


def start(layout):
    routes = PrivateRoutes(layout)
    at_any_exit(routes.close)
    return start_server(layout, routes)


@functools.lru_cache(maxsize=None)
def target():
    with reserved_ports(len(NAMES)) as ports:
        tasks = tuple(Task("worker", index, "127.0.0.1", port) for index, port in enumerate(ports))
        return [start(Layout(tasks, task)) for task in tasks][0]


def workers(count, hosts=("127.0.0.1",) * 4):
    """Inside this context, programs run as the chief of `count` workers. `hosts` are only described to them."""
    members = [cluster.Worker(NAMES[index], f"{hosts[index]}:0", (DEVICES[index],), 1) for index in range(count)]
    return cluster.using(cluster.Cluster(target(), tuple(members)))
