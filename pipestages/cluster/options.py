"""A cluster's timeouts, and who may reach it. The environment carries them to programs that have no flags for them."""

import os
from dataclasses import asdict, dataclass
from typing import Any, Dict, Optional

from pipestages.base import values

SECONDS = values.number(1, 10**6)
_TYPES = {
    "worker_timeout": SECONDS,
    "start_timeout": SECONDS,
    "trusted_network": values.boolean,
    "secret_file": values.path,
}


@dataclass(frozen=True)
class ClusterOptions:
    """The arguments of `join_cluster`, resolved.

    Attributes:
        worker_timeout: the seconds within which every worker reports one that has died or hangs.
        start_timeout: the same for one that never starts.
        trusted_network: whether the servers are left open to whoever can reach them.
        secret_file: where the hosts' secret is, if not in its usual place.
    """

    worker_timeout: float
    start_timeout: float
    trusted_network: bool
    secret_file: Optional[str] = None

    @classmethod
    def resolve(cls, **given: Any) -> "ClusterOptions":
        """Takes each option from `given`, or else from its `PIPESTAGES_` variable, or else its default."""
        found = {name: _read(name, given.get(name)) for name in _TYPES}
        timeout = found["worker_timeout"] or 30.0
        return cls(timeout, found["start_timeout"] or timeout, bool(found["trusted_network"]), found["secret_file"])

    def environment(self) -> Dict[str, str]:
        return {_variable(name): str(value) for name, value in asdict(self).items() if value is not None}


def _read(name: str, value: Any) -> Any:
    if value is not None:
        return values.checked(name, value, _TYPES[name])
    text = os.environ.get(_variable(name), "").strip()
    return values.checked(_variable(name), text, _TYPES[name]) if text else None


def _variable(name: str) -> str:
    return f"PIPESTAGES_{name.upper()}"
