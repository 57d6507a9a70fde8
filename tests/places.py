"""Folders of every kind that a user may name, and a store that fails."""

import contextlib
import itertools
import uuid

import pytest
import tensorflow

from pipestages.tfcompat import tf

AWKWARD = "lr[0.1] a*b? c\\d #%20"
HAS_RAM = hasattr(tf.io.gfile, "get_registered_schemes")
needs_ram = pytest.mark.skipif(not HAS_RAM, reason="this TensorFlow has no ram://")


def address(kind, tmp_path, name=AWKWARD):
    """A folder that does not exist yet, as text. `kind` is local, file or ram."""
    if kind == "ram" and not HAS_RAM:
        pytest.skip("this TensorFlow has no ram://")
    return {"local": f"{tmp_path}/", "file": f"file://{tmp_path}/", "ram": f"ram://{uuid.uuid4().hex}/"}[kind] + name


class Killed(BaseException):
    """Stands for the death of the process, which would take ram:// with it."""


@contextlib.contextmanager
def failing_store(monkeypatch, moment, killed):
    """Fails the change to a store that has the number `moment`. If `killed`, no later one happens either.

    As in an object store, a rename is a copy and then a removal.
    """
    gfile, numbers = tensorflow.io.gfile, itertools.count()

    def guarded(function, is_change=lambda *args: True):
        def call(*args, **kwargs):
            if is_change(*args):
                number = next(numbers)
                if killed and number >= moment:
                    raise Killed
                if number == moment:
                    raise tf.errors.ResourceExhaustedError(None, None, "over quota")
            return function(*args, **kwargs)

        return call

    def rename(source, target, overwrite):
        assert not gfile.isdir(source)
        gfile.copy(source, target, overwrite)
        gfile.remove(source)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for name in ("copy", "makedirs", "remove", "rmtree"):
            patch.setattr(gfile, name, guarded(getattr(gfile, name)))
        patch.setattr(gfile, "GFile", guarded(gfile.GFile, lambda name, mode: mode != "rb"))
        patch.setattr(gfile, "rename", rename)
        yield
