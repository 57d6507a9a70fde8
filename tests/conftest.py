import contextlib
import gc
import os
from pathlib import Path

import hypothesis
import pytest

import pipestages  # noqa: F401  (before TensorFlow, as users are told to)
from pipestages import notices
from tests.cluster.forks import Forker

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],  # which a busy machine would fail
)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    """Keeps the garbage collector from walking TensorFlow's modules again for every few graphs."""
    gc.set_threshold(20000)
    if hasattr(gc, "freeze"):  # from Python 3.7
        gc.freeze()


@pytest.fixture(scope="session")
def forker():
    with contextlib.closing(Forker()) as forker:
        yield forker


@pytest.fixture(autouse=True)
def fresh_notices():
    notices._reported.clear()


@pytest.fixture
def no_loss_curve(monkeypatch):
    """Drawing it takes longer than most tests train."""
    monkeypatch.setattr("pipestages.run.training.draw_loss_curve", lambda folder: None)


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the real configs and data sets in ../shared/data are not here")
    return path
