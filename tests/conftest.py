import contextlib
import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

import pipestages  # noqa: F401  (before TensorFlow, as users are told to)
from pipestages.base import notices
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


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on three GPUs, virtual ones if there are fewer")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory()  # so that no test depends on what this machine ran before
    config.add_cleanup(cache.cleanup)
    os.environ["PIPESTAGES_CACHE"] = cache.name
    os.environ.pop("TF_XLA_FLAGS", None)  # where a worker of pytest's would inherit its parent's cache
    if config.getoption("--gpu"):
        _make_three_gpus()
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _make_three_gpus():
    from pipestages.tfcompat import tf

    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        raise pytest.UsageError("--gpu: TensorFlow sees no GPU.")
    if len(gpus) < 3:
        tf.config.set_visible_devices(gpus[0], "GPU")
        tf.config.set_logical_device_configuration(gpus[0], [tf.config.LogicalDeviceConfiguration(1024)] * 3)
    tf.config.experimental.enable_tensor_float_32_execution(False)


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
def no_finalizers():
    """For input that reaches the recursion limit. Python 3.6 aborts if an earlier test's graph is collected there."""
    gc.disable()
    yield
    gc.enable()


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
