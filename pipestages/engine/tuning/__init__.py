"""Chooses a pipeline's kernels and threads: by rule, or on a CPU by timing its own segments."""

from pipestages.engine.tuning.choice import choose_kernels
from pipestages.engine.tuning.workload import this_machine

__all__ = ["choose_kernels", "this_machine"]
