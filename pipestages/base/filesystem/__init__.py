"""Paths, files and locks, on a local disk or in any store that TensorFlow has."""
