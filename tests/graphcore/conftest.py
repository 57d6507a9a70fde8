import pytest

from pipestages.core import backends
from pipestages.tfcompat import tf
from tests.graphcore.stand_in import Sdk


@pytest.fixture(autouse=True)
def graph(monkeypatch):
    monkeypatch.delenv(backends.VARIABLE, raising=False)
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.fixture
def install(monkeypatch):
    """Makes this process look as if it had just loaded that release of the SDK."""

    def install(release="3.4"):
        return Sdk(release).install(monkeypatch)

    return install
