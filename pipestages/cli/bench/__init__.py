"""`pipestages bench`: the runs of a benchmark file, each timed in processes of its own.

file -> entries (with graphcore and sweeps) -> runs -> rounds of worker processes -> summary -> table, files, chart
"""
