"""This process's TensorFlow server."""

import os
from typing import Any, List

from pipestages.base.machine import cores
from pipestages.base.notices import report_once
from pipestages.cluster.confinement import confine, is_loopback, require_confinement
from pipestages.errors import UserError
from pipestages.tfcompat import tf

_servers: List[tf.train.Server] = []  # TensorFlow cannot stop one, so each lives as long as the process


def start_server(cluster: Any, job: str, index: int, trusted_network: bool = False) -> tf.train.Server:
    """Starts one task of `cluster`, a `ClusterSpec` or its dict. If all are on loopback, no other machine gets in."""
    spec = tf.train.ClusterSpec(cluster)
    hosts = {address.rpartition(":")[0] for name in spec.jobs for address in spec.job_tasks(name)}
    port = int(spec.task_address(job, index).rpartition(":")[2])
    confined = not trusted_network and all(map(is_loopback, hosts))
    if confined:
        require_confinement()
    elif not trusted_network:
        report_once(f"Anyone who can reach port {port} can run code as you. Keep the cluster on a trusted network.")
    _bypass_proxies(sorted(hosts))
    # A server's thread pools are fixed when it starts, whatever its sessions ask for.
    pools = tf.ConfigProto(intra_op_parallelism_threads=cores(), inter_op_parallelism_threads=max(cores(), 2))
    try:
        server = tf.distribute.Server(spec, job, index, "grpc", pools, start=False)
    except tf.errors.UnknownError:
        raise UserError(f"Cannot listen on port {port}. Is another program, or an earlier run, using it?") from None
    _servers.append(server)
    if confined:
        confine(port)
    server.start()
    return server


def _bypass_proxies(hosts: List[str]) -> None:
    """gRPC would send the workers' traffic to a web proxy, even that for loopback."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        name = "no_grpc_proxy" if "no_grpc_proxy" in os.environ else "no_proxy"
        before = os.environ.get(name) or os.environ.get(name.upper())
        os.environ[name] = ",".join(filter(None, [before, "localhost", *(host.strip("[]") for host in hosts)]))
