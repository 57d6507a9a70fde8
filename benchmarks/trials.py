"""Lets a contender find its own best settings before it is timed."""

import statistics
import time
from typing import Any, Callable, Dict, List, Mapping, TypeVar

Choice = TypeVar("Choice")
CHOSE = "chose: "  # begins the line of a contender's log that says what it settled on


def step_times(steps: Mapping[Choice, Callable[[], Any]], rounds: int = 3, repeats: int = 1) -> Dict[Choice, float]:
    """The median seconds for `repeats` calls of each, over interleaved rounds that follow one to warm up."""
    times: Dict[Choice, List[float]] = {choice: [] for choice in steps}
    for _ in range(rounds + 1):
        for choice, step in steps.items():
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            times[choice].append(time.perf_counter() - start)
    return {choice: statistics.median(seconds[1:]) for choice, seconds in times.items()}
