import os
from pathlib import Path

import hypothesis
import pytest

import pipestages  # noqa: F401  (before TensorFlow, as users are told to)
from pipestages import notices

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_notices():
    notices._reported.clear()


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the real configs and data sets in ../shared/data are not here")
    return path
