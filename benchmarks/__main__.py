"""`python -m benchmarks`: prints the tables of docs/performance.md."""

import argparse
from typing import Iterable, Sequence

from benchmarks import scaling, speed
from benchmarks.contenders import DEFAULT_LOOP, ENGINE, PEER, TUNED_LOOP
from benchmarks.workloads import WORKLOADS

OTHERS = {"peer": PEER, "default": DEFAULT_LOOP, "tuned": TUNED_LOOP}


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header)):
        print("| " + " | ".join(cells) + " |", flush=True)
    for cells in rows:
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--against", nargs="*", choices=OTHERS, default=list(OTHERS), help="the peer needs torch")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each round")
    parser.add_argument("--skip-scaling", action="store_true", help="leave out the table of size and memory by count")
    arguments = parser.parse_args()
    names = [ENGINE] + [OTHERS[name] for name in arguments.against]
    workloads = [WORKLOADS[name] for name in arguments.workloads]
    _print_table(
        ["workload", "samples/s"] + [f"against {name}" for name in names[1:]],
        (speed.row(one, names, speed.measure(one, names, arguments.rounds, arguments.seconds)) for one in workloads),
    )
    if not arguments.skip_scaling:
        header = ["transformer-1x32"] + [f"count {count:,}" for count in scaling.COUNTS] + ["ratio"]
        _print_table(header, scaling.rows(WORKLOADS["transformer-1x32"], rounds=3))


if __name__ == "__main__":
    main()
