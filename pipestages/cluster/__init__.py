"""One program on many processes, by TensorFlow's own distributed runtime. Importing this loads no TensorFlow."""

from pipestages.cluster.description import Cluster, Worker
from pipestages.cluster.membership import current, host_device, is_one_machine, join_cluster, leave_cluster, using

__all__ = ["Cluster", "Worker", "current", "host_device", "is_one_machine", "join_cluster", "leave_cluster", "using"]
