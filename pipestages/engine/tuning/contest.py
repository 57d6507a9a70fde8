"""Finds the fastest kernels by changing one thing at a time, and keeping each change that wins its rounds."""

import logging
import statistics
from dataclasses import replace
from typing import Any, Callable, Dict, List

from pipestages.base import machine
from pipestages.core.kernels import Kernels
from pipestages.engine.kernels import products
from pipestages.engine.tuning.rule import at_once, most_in_flight
from pipestages.engine.tuning.trial import Trial
from pipestages.engine.tuning.workload import Workload

_MARGIN = 1.02  # what a change has to gain
_CLEAR = 1.15  # a ratio beyond which two rounds settle it
_ROUNDS, _LEAST_SECONDS = 5, 0.1
_BUILD_SECONDS_PER_OP = 5e-3  # to lower and compile, on average over the changes

_logger = logging.getLogger(__name__)


def changes(workload: Workload, start: Kernels) -> List[Dict[str, Any]]:
    """What to try, each on top of the changes that have won before it."""
    cores, in_flight = machine.cores(), start.in_flight or 1
    found: List[Dict[str, Any]] = [{"matmul": "batched"}] if any(map(products.can_batch, workload.ops)) else []
    found.append({"xla": "elementwise" if start.xla == "none" else "none"})
    forms = ["plain", "transposed"] if any(map(products.can_transpose, workload.ops)) else ["plain"]
    found += [{"xla": "all", "matmul": form, "threads": cores} for form in reversed(forms)]
    if cores > workload.busy:  # the other ways to use spare cores
        layouts = dict.fromkeys([(in_flight, 1), (in_flight, cores), (max(in_flight // 2, 1), cores), (1, cores)])
        found += [{"in_flight": n, "threads": t} for n, t in layouts if (n, t) != (in_flight, start.threads)]
    elif most_in_flight(workload) > in_flight:  # one more fills the bubble, and evens out the stages
        found.append({"in_flight": in_flight + 1})
    if workload.fixed_threads:
        found = [dict(change, threads=workload.fixed_threads) for change in found]
    return [one for place, one in enumerate(found) if one not in found[:place] and replace(start, **one) != start]


def trial_count(workload: Workload, start: Kernels) -> int:
    """Enough micro-batches for a steady state, and no more than a real step has."""
    steady = 4 * at_once(workload, start.in_flight or 1) // workload.placement.copies
    wanted = max(steady, int(_LEAST_SECONDS / workload.seconds))
    return max(min(wanted, workload.turns or wanted) // workload.placement.fold, 1)


def cost(workload: Workload, start: Kernels) -> float:
    """A guess at the seconds that `fastest` takes."""
    step = trial_count(workload, start) * workload.placement.replicas * workload.seconds / machine.cores()
    each = len(workload.ops) * _BUILD_SECONDS_PER_OP + 2 * _ROUNDS * max(step, _LEAST_SECONDS)
    return len(changes(workload, start)) * each


def fastest(workload: Workload, start: Kernels, make_trial: Callable[[Kernels], Trial]) -> Kernels:
    """The winning kernels. At most two trials are open at a time."""
    best = make_trial(start)
    try:
        best.seconds()
        for change in changes(workload, start):
            other = make_trial(replace(best.kernels, **change))
            try:
                gain = _gain(best, other)
                _logger.debug("%s runs at %.2f times the speed of %s.", other.kernels, gain, best.kernels)
                best, other = (other, best) if gain > _MARGIN else (best, other)
            finally:
                other.close()  # whichever has lost
        return best.kernels
    finally:
        best.close()


def _gain(best: Trial, other: Trial) -> float:
    other.seconds()  # which compiles
    repeats = max(int(_LEAST_SECONDS / best.seconds()), 1)
    ratios: List[float] = []
    while len(ratios) < _ROUNDS:
        order = (best, other) if len(ratios) % 2 else (other, best)
        seconds = {trial: sum(trial.seconds() for _ in range(repeats)) for trial in order}
        ratios.append(seconds[best] / seconds[other])
        if len(ratios) > 1 and (min(ratios) > _CLEAR or max(ratios) < 1 / _CLEAR):
            break
    return statistics.median(ratios)
