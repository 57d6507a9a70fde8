"""`pipestages bench`: the runs of a benchmark file, each timed in processes of its own.

file -> entries (with graphcore and sweeps) -> runs -> rounds of worker processes -> summary -> table, files, chart
"""

from pipestages.cli.bench.arguments import add_bench_command

__all__ = ["add_bench_command"]
