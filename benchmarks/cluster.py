"""`python -m benchmarks.cluster`: prints the tables of docs/cluster.md. It needs Linux, and `speed` an idle machine."""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any, Iterator, List

import numpy as np

from benchmarks.contenders import processes
from benchmarks.contenders.cluster_workers import Workers
from benchmarks.contenders.processes import ENGINE, PEER
from benchmarks.reporting import print_table
from benchmarks.tables import speed
from benchmarks.workloads import DEVICES, WORKLOADS, Workload

CLUSTER = "two workers"
CHOICES = [name for name, workload in WORKLOADS.items() if workload.kind in ("transformer", "convolution")]
_PIPELINE, _BERT = "benchmarks.contenders.engine:prepare", "benchmarks.contenders.cluster_bert:prepare"


def print_speed(arguments: argparse.Namespace) -> None:
    def start(name: str, workload: Workload, folder: Path) -> Any:
        if name == CLUSTER:
            return Workers(name, _PIPELINE, workload, DEVICES, folder)
        return processes.start(name, workload, folder)

    def row(workload: Workload) -> List[str]:
        return speed.row(workload, names, speed.measure(workload, names, arguments.rounds, arguments.seconds, start))

    others = {ENGINE: "one process"} if arguments.skip_peer else {ENGINE: "one process", PEER: PEER}
    names = [CLUSTER, *others]
    header = ["workload", "samples/s on two workers", *(f"against {title}" for title in others.values())]
    print_table(header, (row(WORKLOADS[name]) for name in arguments.workloads))


def print_traffic(arguments: argparse.Namespace) -> None:
    def row(workload: Workload) -> List[str]:
        with _workers(_PIPELINE, workload, DEVICES) as workers:
            # The first step sends the graph too, and other programs can only add to a count.
            moved = min(workers.bytes_of_a_step() for _ in range(4)) / workload.count
        least = 3 * workload.data("inputs")[0].nbytes  # the activation, the target beside it, and the gradient
        return [workload.name, f"{moved:,.0f}", f"{least:,}", f"{moved / least:.3f}"]

    header = ["workload", "bytes per micro-batch", "minimum", "ratio"]
    print_table(header, (row(WORKLOADS[name]) for name in arguments.workloads))


def print_memory(arguments: argparse.Namespace) -> None:
    losses = []

    def row(count: int) -> List[str]:
        with _workers(_BERT, WORKLOADS["bert-mini-4x16"], count) as workers:
            losses.append(workers.run(2)[1])
            np.testing.assert_allclose(losses[-1], losses[0], rtol=1e-3, err_msg=f"{count} workers train otherwise")
            return [str(count), "; ".join(f"{peak / 1e6:,.0f}" for peak in workers.peak_bytes())]

    print_table(["workers", "peak memory of each, the chief first (MB)"], map(row, arguments.workers))


@contextlib.contextmanager
def _workers(target: str, workload: Workload, count: int) -> Iterator[Workers]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield stack.enter_context(contextlib.closing(Workers("workers", target, workload, count, Path(folder))))


def main() -> None:
    tables = {"speed": print_speed, "traffic": print_traffic, "memory": print_memory}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--workloads", nargs="+", choices=CHOICES, default=CHOICES, help="for speed and traffic")
    parser.add_argument("--skip-peer", action="store_true", help="the peer needs torch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each round")
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2, 4], help="for the memory of BERT-base")
    arguments = parser.parse_args()
    tables[arguments.table](arguments)


if __name__ == "__main__":
    main()
