"""The cluster that this process belongs to: joining it, and leaving it."""

import atexit
import contextlib
import sys
from typing import Callable, Iterator, List, Optional

from pipestages.cluster.description import Cluster
from pipestages.cluster.layout import forget_description, read_layout
from pipestages.cluster.options import ClusterOptions

# A process has one server, which cannot be stopped, so membership is the process's too.
_joined: Optional[Cluster] = None
_dismiss: Optional[Callable[[int], None]] = None
_chosen: List[Optional[Cluster]] = []


def join_cluster(
    worker_timeout: Optional[float] = None,
    start_timeout: Optional[float] = None,
    trusted_network: Optional[bool] = None,
    secret_file: Optional[str] = None,
) -> Optional[Cluster]:
    """Join the cluster that `TF_CONFIG` or Slurm describes.

    Only the chief returns. The others run its stages until it ends, and then exit. The first pipeline joins by itself;
    an earlier call spares the others what comes before it, such as loading data.

    If a worker is lost, every other process names it on standard error and exits with status 75.

    Args:
        worker_timeout: seconds within which a worker that dies or hangs is reported. None takes
            `$PIPESTAGES_WORKER_TIMEOUT`, or 30.
        start_timeout: the same for one that never starts. None takes `$PIPESTAGES_START_TIMEOUT`, or `worker_timeout`.
        trusted_network: uses open ports and no secret, so that whoever can reach a worker can run code as you. None
            takes `$PIPESTAGES_TRUSTED_NETWORK`, or False.
        secret_file: the secret that a cluster of several hosts needs. None takes `$PIPESTAGES_SECRET_FILE`, or the file
            that `pipestages secret` writes.

    Returns:
        A description of the cluster's workers, or None if this process is alone.
    """
    global _joined, _dismiss
    layout = read_layout()
    if layout is not None:
        from pipestages.cluster.joining import join

        options = ClusterOptions.resolve(
            worker_timeout=worker_timeout,
            start_timeout=start_timeout,
            trusted_network=trusted_network,
            secret_file=secret_file,
        )
        _joined, _dismiss = join(layout, options)
        # Python notes an uncaught exception there, and does not tell exit handlers the status.
        atexit.register(lambda: leave_cluster(int(hasattr(sys, "last_value"))))
    forget_description()
    return _joined


def leave_cluster(status: int = 0) -> None:
    """Lets the other workers exit with `status`. The end of the process does this too."""
    global _joined, _dismiss
    dismiss, _joined, _dismiss = _dismiss, None, None
    if dismiss is not None:
        dismiss(status)


def current() -> Optional[Cluster]:
    """The cluster that pipelines and sessions use, joined if it has not been yet; None in a process that is alone."""
    return _chosen[-1] if _chosen else join_cluster()


@contextlib.contextmanager
def using(cluster: Optional[Cluster]) -> Iterator[None]:
    """Makes `cluster` the current one. With None, pipelines and sessions stay in this process."""
    _chosen.append(cluster)
    try:
        yield
    finally:
        _chosen.pop()


def host_device() -> str:
    """The CPU of the process that runs the user's program."""
    joined = current()
    return joined.host if joined else "/device:CPU:0"


def is_one_machine() -> bool:
    """Whether all workers are known to see the same files."""
    joined = current()
    return joined is not None and len({worker.address.rpartition(":")[0] for worker in joined.workers}) == 1
