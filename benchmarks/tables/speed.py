"""Times the contenders in interleaved rounds, since only ratios within one round survive a noisy machine."""

import contextlib
import statistics
import tempfile
from pathlib import Path
from typing import Any, Callable, Dict, List, Sequence

import numpy as np

from benchmarks.contenders.processes import start
from benchmarks.reporting import ratio
from benchmarks.workloads import Workload

_WARM_UP_STEPS = 3


def measure(
    workload: Workload, names: Sequence[str], rounds: int, seconds: float, start: Callable[..., Any] = start
) -> Dict[str, List[float]]:
    """Each contender's samples per second in each round."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        contenders, steps, losses = [], {}, {}
        for name in names:
            contenders.append(stack.enter_context(contextlib.closing(start(name, workload, Path(folder)))))
            losses[name] = contenders[-1].run(_WARM_UP_STEPS)[1]
            steps[name] = max(round(seconds / contenders[-1].run(1)[0]), 1)
            # They start from the same weights and data, so a contender that did less work would show here.
            np.testing.assert_allclose(
                losses[name],
                losses[names[0]],
                rtol=2e-2 if workload.bfloat16 else 1e-3,
                err_msg=f"{name} trains another model",
            )
        speeds: Dict[str, List[float]] = {name: [] for name in names}
        for number in range(rounds):
            first = number % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                step_time = contender.run(steps[contender.name])[0]
                speeds[contender.name].append(workload.micro_batch * workload.count / step_time)
        return speeds


def ratios(speeds: Dict[str, List[float]], name: str) -> List[float]:
    """The first contender's speed over this one's, in each round."""
    return [ours / theirs for ours, theirs in zip(next(iter(speeds.values())), speeds[name])]


def row(workload: Workload, names: Sequence[str], speeds: Dict[str, List[float]]) -> List[str]:
    """The first contender's median speed, then its ratio to each other: the median, and the range over the rounds."""
    ours = speeds[names[0]]
    return [workload.name, f"{statistics.median(ours):,.0f}"] + [ratio(ours, speeds[name]) for name in names[1:]]
