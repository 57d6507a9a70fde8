"""Graphcore's `tensorflow.python.ipu` on stock TensorFlow. Importing this changes nothing; `install()` does."""

from ipu_compat.installation import install, installed, uninstall

__all__ = ["install", "installed", "uninstall"]
