"""The choice of kernels: the user's, else the cache's, else by timing if the run repays that, else by rule."""

import contextlib
import logging

from pipestages import tfcompat
from pipestages.base import machine
from pipestages.core.kernels import Kernels
from pipestages.engine.lower.lowering import Analysis, Counts
from pipestages.engine.tuning import cache, contest
from pipestages.engine.tuning.rule import at_once, by_rule
from pipestages.engine.tuning.sessions import SessionNeeds
from pipestages.engine.tuning.trial import CannotImitate, Trial
from pipestages.engine.tuning.workload import Workload
from pipestages.schedule import Schedule
from pipestages.tfcompat import tf

_USUAL_GAIN = 0.1
# For a run of unknown length: the steps that it is taken to have, and the most seconds to stake on that guess.
_ASSUMED_STEPS, _LARGEST_STAKE = 1000, 60
_LOST_WORKER = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)

_logger = logging.getLogger(__name__)


def choose_kernels(analysis: Analysis, counts: Counts) -> SessionNeeds:
    """The kernels, with what they ask of a session."""
    spec, workload = analysis.spec, Workload(analysis, counts)
    kernels = by_rule(workload, spec.kernels or Kernels())
    is_open = spec.kernels is None and spec.jit is None
    is_in_reach = workload.cluster is not None or not analysis.placement.is_remote
    if is_open and is_in_reach and workload.on_cpu and tfcompat.COMPILES_FUNCTIONS:
        cached = cache.load(workload.key())
        if cached is not None:
            kernels = by_rule(workload, cached)
        elif _repays_timing(workload, kernels):
            with contextlib.suppress(*_LOST_WORKER):  # the watch reports it, and the next run times again
                kernels = _timed(analysis, workload, kernels)
                cache.save(workload.key(), kernels)
    return _needs(workload, kernels)


def _repays_timing(workload: Workload, start: Kernels) -> bool:
    spec, cost = workload.spec, contest.cost(workload, start)
    # Each of two trials has weights, accumulators and a few micro-batches of its own.
    in_flight = at_once(workload, start.in_flight or 1) + workload.busy
    fits = 2 * (2 * workload.weights + in_flight * workload.size) < machine.memory()
    if not fits or (spec.expected_steps is None and cost > _LARGEST_STAKE):
        return False
    steps = max(spec.repeat_count, _ASSUMED_STEPS) if spec.expected_steps is None else spec.expected_steps
    step = (workload.turns or 1) * workload.placement.copies * workload.seconds / machine.cores()
    return _USUAL_GAIN * steps * step > cost


def _timed(analysis: Analysis, workload: Workload, start: Kernels) -> Kernels:
    spec = analysis.spec
    merged = spec.training.merged if spec.training else 1
    count = -(-contest.trial_count(workload, start) // merged) * merged
    count = spec.schedule.count if isinstance(spec.schedule, Schedule) else count
    _logger.info("Timing kernels for this machine, once. It takes about %.0f s.", contest.cost(workload, start))
    target = workload.cluster.target if workload.cluster else ""
    try:
        return contest.fastest(workload, start, lambda one: Trial(analysis, count, _needs(workload, one), target))
    except _LOST_WORKER:
        raise
    except (CannotImitate, tf.errors.OpError) as error:  # made-up values can be ones that the model refuses
        _logger.debug("The kernels cannot be timed without real data: %r", error)
        return start


def _needs(workload: Workload, kernels: Kernels) -> SessionNeeds:
    busy = at_once(workload, kernels.in_flight or 1)
    return SessionNeeds(kernels, workload.placement.names, busy, workload.calls_python, bool(workload.spec.training))
