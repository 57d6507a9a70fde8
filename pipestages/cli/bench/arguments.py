"""The arguments of `pipestages bench`."""

import argparse
from typing import Any

_SUMMARY = "time the runs of a benchmark file, and write a table, JSON, CSV and a chart"


def add_bench_command(commands: Any) -> None:
    """Adds `bench` to the sub-commands of the command line."""
    command = commands.add_parser("bench", help=_SUMMARY, description=_SUMMARY, allow_abbrev=False)
    command.set_defaults(run=_bench)
    add = command.add_argument
    add("file", metavar="FILE", help="a benchmark file, Graphcore's too, or a bundled one: bert, resnet, schedules")
    add("--list", action="store_true", help="check the runs and show them, without running any")
    add("--name", action="append", default=[], metavar="ENTRY", help="only this entry or run; * matches; repeatable")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key in every run; repeatable")
    add("--steps", metavar="N", help="timed steps in each repeat")
    add("--warmup-steps", metavar="N", help="untimed steps after the first, which compiles")
    add("--repeats", metavar="N", help="processes for each run")
    add("--timeout", metavar="SECONDS", help="fail a run if one of its processes takes longer")
    add("--compare", metavar="EARLIER", help="show ratios against an earlier output folder or its results.json")
    add("--output", metavar="DIR", help="the folder for the results (default: a new one, runs/bench-FILE)")
    add("--overwrite", action="store_true", help="replace the results of an earlier benchmark in that folder")
    add("--verbose", action="store_true", help="show each run's settings, and log TensorFlow's own messages")


def _bench(arguments: argparse.Namespace) -> None:
    from pipestages.cli.bench.command import bench

    bench(arguments)
