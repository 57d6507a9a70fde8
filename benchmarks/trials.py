"""Times calls against each other within one process."""

import statistics
import time
from typing import Any, Callable, Dict, List, Mapping, TypeVar

Name = TypeVar("Name")
CHOSE = "chose: "  # begins the line of a contender's log that says what settings it found fastest


def interleaved(calls: Mapping[Name, Callable[[], Any]], rounds: int, seconds: float) -> Dict[Name, List[float]]:
    """The seconds that each call takes, in each round."""
    times: Dict[Name, List[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start, count = time.perf_counter(), 0
            while not count or time.perf_counter() - start < seconds:
                call()
                count += 1
            times[name].append((time.perf_counter() - start) / count)
    return times


def step_times(steps: Mapping[Name, Callable[[], Any]]) -> Dict[Name, float]:
    """The median of three calls of each, after one to warm up. Two processes that do this stay in step."""
    return {name: statistics.median(times[1:]) for name, times in interleaved(steps, 4, 0).items()}
