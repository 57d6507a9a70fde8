"""Four servers inside the test process, which talk to each other by gRPC as separate machines would."""

import functools

from pipestages import cluster
from pipestages.cluster.ports import reserved_ports
from pipestages.cluster.server import start_server

NAMES = [f"/job:worker/replica:0/task:{index}" for index in range(4)]
DEVICES = [f"{name}/device:CPU:0" for name in NAMES]


@functools.lru_cache(maxsize=None)
def target():
    with reserved_ports(len(NAMES)) as ports:
        layout = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        return [start_server(layout, "worker", index) for index in range(len(NAMES))][0].target


def workers(count, hosts=("127.0.0.1",) * 4):
    """Inside this context, programs run as the chief of `count` workers. `hosts` are only described to them."""
    members = [cluster.Worker(NAMES[index], f"{hosts[index]}:0", (DEVICES[index],), 1) for index in range(count)]
    return cluster.using(cluster.Cluster(target(), tuple(members)))
