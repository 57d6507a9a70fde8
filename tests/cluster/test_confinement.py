"""Who can reach the servers."""

import json
import socket
import subprocess
import sys

import pytest

from pipestages.cluster.ports import reserved_ports
from pipestages.cluster.server import start_server
from pipestages.errors import UserError
from tests.cluster import namespaces
from tests.cluster.conftest import linux_only
from tests.cluster.forks import environment

pytestmark = linux_only


def test_another_machine_reaches_an_open_worker_and_not_a_confined_one(tmp_path):
    command = [sys.executable, "-m", namespaces.__name__]
    run = subprocess.run(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, universal_newlines=True)
    if run.returncode == namespaces.UNAVAILABLE:
        pytest.skip(f"network namespaces cannot be made here: {run.stdout.strip()}")
    seen = json.loads(run.stdout)
    assert seen["here"] == ["connected", "connected"]
    assert seen["there"] == ["ConnectionRefusedError", "connected"]
    assert seen["early"].startswith(f"{namespaces.THERE} connected to port")


def test_a_server_that_cannot_be_confined_never_opens_its_port(monkeypatch):
    monkeypatch.setattr(socket, "SO_BINDTODEVICE", 9999)  # an option that the kernel does not know
    with reserved_ports(1) as (port,):
        with pytest.raises(UserError, match="--trusted-network"):
            start_server({"worker": [f"localhost:{port}"]}, "worker", 0)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_a_port_in_use_is_named():
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        other.listen()
        port = other.getsockname()[1]
        with pytest.raises(UserError, match=f"port {port}"):
            start_server({"worker": [f"localhost:{port}"]}, "worker", 0)
