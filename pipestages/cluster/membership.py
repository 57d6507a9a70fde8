"""Which cluster this process belongs to."""

import contextlib
from typing import Iterator, List, Optional

from pipestages.cluster.description import Cluster

_clusters: List[Optional[Cluster]] = []


def current() -> Optional[Cluster]:
    """The cluster that pipelines and sessions use; None in a process that works alone."""
    return _clusters[-1] if _clusters else None


@contextlib.contextmanager
def using(cluster: Optional[Cluster]) -> Iterator[None]:
    """Makes `cluster` the current one. With None, pipelines and sessions stay in this process."""
    _clusters.append(cluster)
    try:
        yield
    finally:
        _clusters.pop()
