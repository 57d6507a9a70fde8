"""`python -m benchmarks.cluster`: prints the tables of docs/cluster.md. It needs Linux and an idle machine."""

import argparse
import contextlib
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any, Iterable, List, Sequence

import numpy as np

from benchmarks import contenders, speed
from benchmarks.cluster_workers import Workers
from benchmarks.contenders import ENGINE, PEER
from benchmarks.workloads import STAGES, WORKLOADS, Workload

CLUSTER = "two workers"
CHOICES = [name for name, workload in WORKLOADS.items() if workload.kind in ("transformer", "convolution")]


def speed_row(workload: Workload, others: Sequence[str], rounds: int, seconds: float) -> List[str]:
    clusters: List[Workers] = []

    def start(name: str, workload: Workload, folder: Path) -> Any:
        if name != CLUSTER:
            return contenders.start(name, workload, folder)
        clusters.append(Workers(name, "benchmarks.engine:prepare", workload, STAGES, folder))
        return clusters[0]

    names = [CLUSTER, *others]
    cells = speed.row(workload, names, speed.measure(workload, names, rounds, seconds, start))
    moved = statistics.median(clusters[0].traffic[-rounds:]) / workload.count
    least = 3 * workload.data("inputs")[0].nbytes  # the activation, the target beside it, and the gradient
    return cells + [f"{moved:,.0f}", f"{least:,}"]


def memory_rows(counts: Sequence[int]) -> Iterable[List[str]]:
    losses = []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            workers = Workers("BERT", "benchmarks.cluster_bert:prepare", WORKLOADS["bert-mini-4x16"], count, Path(folder))
            with contextlib.closing(workers):
                losses.append(workers.run(2)[1])
                np.testing.assert_allclose(losses[-1], losses[0], rtol=1e-3, err_msg=f"{count} workers train otherwise")
                yield [str(count), ", ".join(f"{peak / 1e6:,.0f}" for peak in workers.peak_bytes())]


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=CHOICES, default=CHOICES)
    parser.add_argument("--skip-peer", action="store_true", help="the peer needs torch")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each round")
    parser.add_argument("--memory", nargs="*", type=int, default=[1, 2, 4], help="numbers of workers for BERT-base")
    arguments = parser.parse_args()
    others = {ENGINE: "one process"} if arguments.skip_peer else {ENGINE: "one process", PEER: PEER}
    if arguments.workloads:
        ratios = [f"against {title}" for title in others.values()]
        _print_table(
            ["workload", "samples/s on two workers", *ratios, "bytes per micro-batch", "minimum"],
            (speed_row(WORKLOADS[one], list(others), arguments.rounds, arguments.seconds) for one in arguments.workloads),
        )
    if arguments.memory:
        _print_table(["workers", "peak memory of each for BERT-base (MB)"], memory_rows(arguments.memory))


if __name__ == "__main__":
    main()
