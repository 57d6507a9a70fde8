"""Folders of every kind that a user may name."""

import uuid

import pytest

from pipestages.tfcompat import tf

AWKWARD = "lr[0.1] a*b? c\\d #%20"
HAS_RAM = hasattr(tf.io.gfile, "get_registered_schemes")
needs_ram = pytest.mark.skipif(not HAS_RAM, reason="this TensorFlow has no ram://")


def address(kind, tmp_path, name=AWKWARD):
    """A folder that does not exist yet, as text. `kind` is local, file or ram."""
    if kind == "ram" and not HAS_RAM:
        pytest.skip("this TensorFlow has no ram://")
    return {"local": f"{tmp_path}/", "file": f"file://{tmp_path}/", "ram": f"ram://{uuid.uuid4().hex}/"}[kind] + name
