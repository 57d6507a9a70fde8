"""The kernels and threads that a pipeline gets when nothing is timed."""

from dataclasses import replace

from pipestages import tfcompat
from pipestages.base import machine
from pipestages.base.notices import report_once
from pipestages.core.kernels import Kernels
from pipestages.engine.tuning.workload import Workload

_MEMORY_SHARE = 0.25  # of the machine's, for the further micro-batches in flight


def by_rule(workload: Workload, given: Kernels) -> Kernels:
    """`given`, with each open field filled in."""
    in_flight = given.in_flight or _in_flight(workload)
    if in_flight > 1 and (workload.takes_turns or workload.joins_replicas):
        cause = "the Sequential schedule has one" if workload.takes_turns else "replicas meet within each"
        report_once(f"in_flight={in_flight} has no effect: {cause} micro-batch at a time.")
        in_flight = 1
    xla = given.xla or _xla(workload)
    # Threads that share a kernel wait for each other, so they get only what the micro-batches cannot use. But they are
    # also the ones that run a compiled function, and with only one the devices would take turns.
    has_spare = at_once(workload, in_flight) < machine.cores() or (xla == "all" and not tfcompat.IS_TF1)
    filled = Kernels(xla, "plain", threads=machine.cores() if has_spare else 1)
    if workload.fixed_threads and given.threads not in (None, workload.fixed_threads):
        where = "eager code. Set it with tf.config.threading"
        where = "a cluster, where each worker uses all its cores" if workload.cluster else where
        report_once(f"threads={given.threads} has no effect on {where}.")
    threads = workload.fixed_threads or given.threads or filled.threads
    return replace(filled, **{**given.given(), "in_flight": in_flight, "threads": threads})


def at_once(workload: Workload, in_flight: int) -> int:
    """How many micro-batches can be worked on at the same time."""
    copies = workload.placement.copies
    if in_flight == 1:
        return workload.busy
    return min(workload.busy + copies * (in_flight - 1), copies * (workload.turns or machine.cores()))


def most_in_flight(workload: Workload) -> int:
    """How many a device may be given without being asked."""
    is_local = workload.on_cpu and not workload.placement.is_remote and not tfcompat.IS_TF1
    # Python may stand for a device of its own, or count on the order in which a device calls it.
    if not is_local or workload.takes_turns or workload.joins_replicas or workload.calls_python:
        return 1
    room = int(_MEMORY_SHARE * machine.memory()) // max(workload.size * workload.placement.copies, 1)
    return min(1 + room, workload.turns or machine.cores())


def _in_flight(workload: Workload) -> int:
    spare = max(machine.cores() - workload.busy, 0) // workload.placement.copies
    # Inference stashes nothing, so one more costs little, and keeps a core at work beside a slower stage.
    return min(1 + max(spare, 0 if workload.trains else 1), most_in_flight(workload))


def _xla(workload: Workload) -> str:
    if workload.spec.jit is not None:
        return "all" if workload.spec.jit else "none"
    if tfcompat.IS_TF1:
        return "elementwise"
    if not workload.on_cpu:
        return "all"
    if not tfcompat.onednn_is_off():
        return "none"
    report_once(
        "TensorFlow was loaded without its oneDNN kernels, so pipelines use XLA where it helps instead. "
        "For full speed import pipestages before TensorFlow, or set TF_ENABLE_ONEDNN_OPTS=1."
    )
    return "elementwise"
