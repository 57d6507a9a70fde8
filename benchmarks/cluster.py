"""`python -m benchmarks.cluster`: the tables of docs/cluster.md. It needs Linux, and for times an idle machine."""

import argparse
from pathlib import Path
from typing import Any, List

import numpy as np

from benchmarks.contenders import processes
from benchmarks.contenders.cluster_workers import Workers
from benchmarks.contenders.processes import ENGINE, PEER
from benchmarks.reporting import print_table
from benchmarks.tables import cluster_sizes, speed
from benchmarks.workloads import DEVICES, WORKLOADS, Workload
from pipestages.schedule import Costs, build_schedule, simulate

CLUSTER = f"{DEVICES} workers"
CHOICES = [name for name, workload in WORKLOADS.items() if workload.kind in ("transformer", "convolution")]
_WAITS, _HOSTS, _DELAY = "benchmarks.contenders.cluster_waits:prepare", 4, 0.005


def print_speed(arguments: argparse.Namespace) -> None:
    def start(name: str, workload: Workload, folder: Path) -> Any:
        if name == CLUSTER:
            return Workers(cluster_sizes.PIPELINE, workload, DEVICES, folder)
        return processes.start(name, workload, folder)

    def row(workload: Workload) -> List[str]:
        return speed.row(workload, names, speed.measure(workload, names, arguments.rounds, arguments.seconds, start))

    others = {ENGINE: "one process"} if arguments.skip_peer else {ENGINE: "one process", PEER: PEER}
    names = [CLUSTER, *others]
    header = ["workload", "samples/s on two workers", *(f"against {title}" for title in others.values())]
    print_table(header, (row(WORKLOADS[name]) for name in arguments.workloads))


def print_delay(arguments: argparse.Namespace) -> None:
    from benchmarks.contenders.cluster_waits import real_wait  # here, since these load TensorFlow
    from benchmarks.tables import waiting

    one, two, schedules = real_wait(1), real_wait(2), waiting.OVER_A_NETWORK
    with cluster_sizes.on_hosts(_WAITS, WORKLOADS[CHOICES[0]], _HOSTS, _DELAY, devices=_HOSTS) as workers:
        rounds = [workers.run(len(schedules))[1] for _ in range(1 + arguments.rounds)]
    rows = []
    for schedule, measured in zip(schedules, np.median(rounds[1:], axis=0)):
        each = one if schedule.name == "ZeroBubble" else two / 2
        costs = Costs(one, each, each, latency=_DELAY)
        simulated = simulate(build_schedule(schedule, range(_HOSTS), waiting.COUNT), costs).step_time
        rows.append([schedule.name, f"{simulated:.2f}", f"{measured / simulated - 1:+.1%}"])
    print_table(["schedule", "simulated s", "measured"], rows)


def print_traffic(arguments: argparse.Namespace) -> None:
    print_table(
        cluster_sizes.TRAFFIC_HEADER, (cluster_sizes.traffic_row(WORKLOADS[one]) for one in arguments.workloads)
    )


def main() -> None:
    tables = {
        "speed": print_speed,
        "delay": print_delay,
        "traffic": print_traffic,
        "replicas": lambda _: print_table(cluster_sizes.REPLICAS_HEADER, cluster_sizes.replicas_rows()),
        "state": lambda _: print_table(cluster_sizes.STATE_HEADER, cluster_sizes.state_rows()),
        "memory": lambda _: print_table(cluster_sizes.LARGE_HEADER, cluster_sizes.large_rows()),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--workloads", nargs="+", choices=CHOICES, default=CHOICES, help="for speed and traffic")
    parser.add_argument("--skip-peer", action="store_true", help="the peer needs torch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each round")
    arguments = parser.parse_args()
    tables[arguments.table](arguments)


if __name__ == "__main__":
    main()
