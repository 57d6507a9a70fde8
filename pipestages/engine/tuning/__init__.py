"""Chooses the kernels and threads that the passes run with: by rule, or on a CPU by timing the pipeline's segments."""
