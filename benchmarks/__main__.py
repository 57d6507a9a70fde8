"""`python -m benchmarks`: prints the tables of docs/performance.md."""

import argparse
import importlib
from typing import Dict, Iterable, List

from benchmarks.contenders.processes import (
    COMPILED_TORCH,
    DEFAULT_LOOP,
    ENGINE,
    MERGED,
    PEER,
    TORCH_LOOP,
    TUNED_LOOP,
    XLA_LOOP,
)
from benchmarks.reporting import print_table
from benchmarks.tables import efficiency, keras_fit, scaling, speed
from benchmarks.workloads import WORKLOADS, suits_this_machine

OTHERS = {
    "peer": PEER,
    "default": DEFAULT_LOOP,
    "tuned": TUNED_LOOP,
    "xla": XLA_LOOP,
    "torch-loop": TORCH_LOOP,
    "torch-compile": COMPILED_TORCH,
}
TABLES = ["speed", "merging", "keras", "keras-memory", "efficiency", "scaling", "waiting", "projection"]


def _print_speeds(arguments: argparse.Namespace) -> None:
    names = [ENGINE] + [OTHERS[name] for name in arguments.against]
    if any(WORKLOADS[name].needs_gpu for name in arguments.workloads):
        names = [name for name in names if name != PEER]  # its stages are processes, which need a GPU each
    results: Dict[str, Dict[str, List[float]]] = {}

    def rows() -> Iterable[List[str]]:
        for name in arguments.workloads:
            results[name] = speed.measure(WORKLOADS[name], names, arguments.rounds, arguments.seconds)
            yield speed.row(WORKLOADS[name], names, results[name])

    print_table(["workload", "samples/s"] + [f"against {name}" for name in names[1:]], rows())
    if arguments.chart:
        from benchmarks.tables import chart  # here, since only this needs matplotlib

        chart.draw(results, arguments.chart)


def _print_merging(arguments: argparse.Namespace) -> None:
    names, merging = [MERGED, ENGINE], [WORKLOADS[name] for name in arguments.workloads if WORKLOADS[name].merged > 1]
    rows = (speed.row(one, names, speed.measure(one, names, arguments.rounds, arguments.seconds)) for one in merging)
    print_table(["workload", "samples/s", "against itself without merging"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    suited = [name for name, workload in WORKLOADS.items() if suits_this_machine(workload)]
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=suited)
    parser.add_argument("--against", nargs="+", choices=OTHERS, default=list(OTHERS), help="three of them need torch")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each round")
    parser.add_argument("--chart", metavar="FILE", help="also draw the speeds")
    arguments = parser.parse_args()
    if "speed" in arguments.tables:
        _print_speeds(arguments)
    if "merging" in arguments.tables:
        _print_merging(arguments)
    if "keras" in arguments.tables:
        transformers = [WORKLOADS[name] for name in arguments.workloads if WORKLOADS[name].kind == "transformer"]
        rows = (keras_fit.speed_row(one, arguments.rounds, arguments.seconds) for one in transformers)
        print_table(keras_fit.SPEED_HEADER, rows)
    if "keras-memory" in arguments.tables:
        print_table(keras_fit.MEMORY_HEADER, keras_fit.memory_rows())
    if "efficiency" in arguments.tables:
        even = [
            WORKLOADS[name] for name in arguments.workloads if WORKLOADS[name].kind in ("transformer", "convolution")
        ]
        print_table(efficiency.HEADER, (efficiency.row(one, arguments.rounds, arguments.seconds) for one in even))
    if "scaling" in arguments.tables:
        print_table(scaling.HEADER, scaling.rows(rounds=3))
    for name in ("waiting", "projection"):
        if name in arguments.tables:
            table = importlib.import_module(
                "benchmarks.tables." + name
            )  # last, since one of them loads TensorFlow here
            print_table(table.HEADER, table.rows())


if __name__ == "__main__":
    main()
