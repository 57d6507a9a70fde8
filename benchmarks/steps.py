"""Training steps of the bundled configs, timed against each other in one process."""

import argparse
import itertools
import statistics
import time
from typing import Any, Callable, Dict, Iterable, List, Mapping, Sequence

import pipestages as ps
from pipestages.run import Mode
from pipestages.run.job import load_job
from pipestages.run.runner import Runner, fresh_graph
from pipestages.tfcompat import tf


class Training:
    """A call makes one step of a bundled config, on generated data."""

    def __init__(self, config: str, settings: Mapping[str, Any]) -> None:
        model = load_job(config, overrides=[{"generated_data": True, **settings}]).model
        with fresh_graph(model.config):
            self.runner = Runner(model, Mode.TRAIN)
            self.runner.build(model.train_data(0))
            self.session = ps.Session()
            self.session.run([tf.global_variables_initializer(), self.runner.initializer])
        self()

    def __call__(self) -> None:
        self.runner.call(self.session, 1e-4)


def timing_arguments(name: str, description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--rounds", type=int, default=5, help="each gives every contender a turn")
    parser.add_argument("--seconds", type=float, default=0.2, help="the least length of a turn")
    return parser.parse_args()


def interleaved(calls: Mapping[str, Callable[[], Any]], rounds: int, seconds: float) -> Dict[str, List[float]]:
    """The seconds that each call takes, in each round."""
    times: Dict[str, List[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start, count = time.perf_counter(), 0
            while not count or time.perf_counter() - start < seconds:
                call()
                count += 1
            times[name].append((time.perf_counter() - start) / count)
    return times


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median and the range of the rounds' own ratios."""
    ratios = [one / other for one, other in zip(above, below)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, each row as soon as it is known."""
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(cells) + " |", flush=True)
    print()
