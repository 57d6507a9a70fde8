"""Reads a benchmark file, ours or Graphcore's, as a list of runs."""
