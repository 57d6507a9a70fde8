"""The compiled computation that is being built, and how many replicas it has.

The vendor counts replicas at the first run: the configured IPUs, divided by those that one replica spans. The engine
needs the count while it builds. So it is *settled* when something first depends on it, and checked before each run.
"""

import contextlib
import threading
from typing import Any, Iterator, List, NamedTuple, NoReturn, Optional, Type

from ipu_compat import limits
from ipu_compat.emulation import devices, system
from ipu_compat.emulation.attempts import Attempt
from ipu_compat.emulation.replica_values import ReplicaValues
from ipu_compat.emulation.sessions import Check, before_running, ops_of
from ipu_compat.emulation.statements import Statements
from ipu_compat.symbols import NotSupported
from pipestages import engine
from pipestages.base.notices import report_once
from pipestages.tfcompat import tf

_building = threading.local()


class Iteration(NamedTuple):
    """One iteration of a loop. `index` counts from 0. A loop with a condition has no `length`."""

    index: tf.Tensor
    length: Any


class Computation:
    """What one `ipu_compiler.compile` builds.

    Attributes:
        width: the IPUs of one replica, which is a power of two.
        queued_replicas: the `replication_factor` of an old program's queues, which counts until IPUs are configured.
        checks: called before each run.
        loops: those that enclose what is being built, the outermost first. A pipeline's stages see none.
        attempts: the form in which each enclosing loop is being built.
    """

    def __init__(self, replicas: Optional[int]) -> None:
        self.graph, self._given = tf.get_default_graph(), replicas
        self._scope_ordinal = devices.current_ordinal()
        self._settled: Optional[int] = None
        self.width, self.queued_replicas = 1, 1
        self.checks: List[Check] = [] if replicas else [self._check_ipus, self._check_replicas]
        self.loops: List[Iteration] = []
        self.attempts: List[Attempt] = []
        self.replica_values = ReplicaValues()
        self.statements = Statements(self.graph)
        self.is_on_host = self.is_in_stage = False

    @property
    def is_placed(self) -> bool:
        """Whether an IPU's scope stands around the computation, or has been entered in it."""
        return self._scope_ordinal is not None

    def place(self, ordinal: int) -> None:
        self._scope_ordinal = ordinal if self._scope_ordinal is None else self._scope_ordinal

    @property
    def _ordinal(self) -> int:
        return self._scope_ordinal or 0

    @property
    def expected_replicas(self) -> int:
        """The count by what is known so far."""
        ipus = system.ipu_count(self._ordinal)
        return self._given or (self.queued_replicas if ipus is None else max(ipus // self.width, 1))

    def settle_replicas(self) -> int:
        self._settled = self._settled or self.expected_replicas
        return self._settled

    def use_ipu(self, index: int) -> None:
        """Note that one replica reaches up to this logical IPU."""
        before, self.width = self.expected_replicas, max(self.width, 2 ** int(max(index, 0)).bit_length())
        if self.expected_replicas == before:
            return
        if self._settled:
            raise NotSupported(
                f"Using IPU {index} leaves room for {self.expected_replicas} replica(s), but a queue or a "
                f"cross-replica op has already been built for {self._settled}. Begin the computation with "
                f"`with scopes.ipu_shard({index}): pass`."
            )
        context = engine.current_trace()
        if context is not None:
            context.replicas = self.expected_replicas

    @contextlib.contextmanager
    def in_stage(self) -> Iterator[None]:
        loops, self.loops, self.is_in_stage = self.loops, [], True
        try:
            yield
        finally:
            self.loops, self.is_in_stage = loops, False

    def guard(self, results: Any) -> None:
        """Make the checks whenever any of `results` is needed."""
        before_running(ops_of(results), self._check)

    def _check(self) -> None:
        for check in self.checks:
            check()

    def _check_ipus(self) -> None:
        ipus = system.ipu_count(self._ordinal)
        if ipus is None and system.summary().counts:
            report_once(
                f"select_ipus names hardware, which does not tell how many IPUs there are, so the program runs with "
                f"{self.expected_replicas} replica(s). Give their number with --ipus, or install(ipus=...)."
            )
        if limits.enforced and ipus is not None and (not ipus or ipus % self.width):
            fail(
                tf.errors.InternalError,
                f"The number of shards needs to divide the number of IPUs: the computation spans {self.width}, as a "
                f"power of two, and /device:IPU:{self._ordinal} has {ipus}. {limits.WAY_OUT}",
            )

    def _check_replicas(self) -> None:
        if self._settled not in (None, self.expected_replicas):
            ipus = system.ipu_count(self._ordinal) or self.width
            fail(
                tf.errors.FailedPreconditionError,
                f"The IPU configuration came too late. Its {ipus} IPU(s) make {self.expected_replicas} replica(s), but "
                f"the graph was built for {self._settled}. Call configure_ipu_system() before building the graph. If "
                f"the program has only this configuration, `python -m ipu_compat --ipus {ipus}` or "
                f"install(ipus={ipus}) does it too.",
            )


def current() -> Optional[Computation]:
    return getattr(_building, "computation", None)


@contextlib.contextmanager
def computation(replicas: Optional[int] = None) -> Iterator[Computation]:
    """The enclosing computation, or else a new one. An estimator knows its `replicas`, whatever is configured."""
    enclosing = current()
    _building.computation = enclosing or Computation(replicas)
    try:
        with devices.watching(_building.computation.place):
            yield _building.computation
        if enclosing is None:
            _building.computation.replica_values.catch_up()
    finally:
        _building.computation = enclosing


def current_loop() -> Optional[Iteration]:
    """The innermost of the vendor's loops around what is being built."""
    building = current()
    return building.loops[-1] if building and building.loops else None


def fail(kind: Type[tf.errors.OpError], message: str) -> NoReturn:
    raise kind(None, None, message)


def fail_when_run(kind: Type[tf.errors.OpError], message: str) -> None:
    """Let the computation build, and raise at each run. Outside a computation, raise now."""
    building = current()
    if building is None:
        fail(kind, message)
    building.checks.append(lambda: fail(kind, message))
