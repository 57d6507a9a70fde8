"""Who gets in, on one machine and through a tunnel. Callers call only the test's own servers, on loopback."""

import contextlib
import errno
import functools
import json
import os
import select
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from pipestages.cli.main import main
from pipestages.cluster.layout import Layout, Task
from pipestages.cluster.mailbox import NEWS, Mailbox
from pipestages.cluster.peer import Peer
from pipestages.cluster.ports import reserved_ports
from pipestages.cluster.server import start_server
from pipestages.cluster.transport import descriptors, early_callers
from pipestages.cluster.transport.folder import SocketFolder
from pipestages.cluster.transport.routes import OpenRoutes, PrivateRoutes
from pipestages.cluster.transport.secret import find_secret
from pipestages.cluster.transport.tunnel import Tunnel, Untrusted
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.cluster import caller
from tests.cluster.caller import GREETING
from tests.cluster.conftest import linux_only
from tests.cluster.forks import wait_for

pytestmark = linux_only


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """The temporary folder's path is longer than a socket's may be."""
    (tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("long" * 30)))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("PIPESTAGES_SECRET_FILE", raising=False)


@pytest.fixture
def tasks():
    with reserved_ports(2) as ports:
        yield tuple(Task("worker", index, "127.0.0.1", port) for index, port in enumerate(ports))


def listening():
    process = psutil.Process()
    connections = getattr(process, "net_connections", None) or process.connections
    return {tuple(entry.laddr) for entry in connections("tcp") if entry.status == psutil.CONN_LISTEN}


def call_from_another_process(host, port):
    return subprocess.check_output(caller.command(host, port)).decode().strip()


def test_no_port_of_a_private_cluster_serves_another_process(tasks):
    before = listening()
    routes = [PrivateRoutes(Layout(tasks, task)) for task in tasks]
    targets = [start_server(Layout(tasks, task), own) for task, own in zip(tasks, routes)]
    Mailbox(tasks[1], f"grpc://{routes[0].address(tasks[1])}").post(NEWS, text="x" * 3_000_000)
    assert Mailbox(tasks[1], targets[1]).take(NEWS) == {"text": "x" * 3_000_000}
    opened = sorted(listening() - before)
    assert [host for host, _ in opened] == ["127.0.0.1", "127.0.0.2"]
    assert [call_from_another_process(*address) for address in opened] == ["turned away"] * 2


def test_a_trusted_network_has_open_ports(tasks):
    start_server(Layout(tasks, tasks[0]), OpenRoutes())
    assert call_from_another_process(*tasks[0].endpoint) == "answered"
    with pytest.raises(UserError, match=f"port {tasks[0].port}"):
        start_server(Layout(tasks, tasks[0]), OpenRoutes())


def test_what_a_caller_sends_while_it_is_redirected_arrives_whole_and_in_order():
    data = os.urandom(8 << 20)
    near, far = socket.socketpair()
    with socket.socket() as listener, socket.socket() as client, near, far, ThreadPoolExecutor(2) as threads:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        client.connect(listener.getsockname())
        client.settimeout(200)
        received = threads.submit(far.makefile("rb").read, len(data))
        sent = threads.submit(send_with_epoll, client, data)
        with listener.accept()[0] as call:
            descriptors.redirect(call, near)
        sent.result()
        assert received.result() == data
        far.send(b"!")
        assert client.recv(1) == b"!"


def test_only_the_connections_of_a_workers_socket_get_larger_buffers(tasks):
    folder, (other, _) = SocketFolder(), socket.socketpair()
    with folder.listen(tasks[0]) as listener:
        folder.publish(tasks[0])
        with folder.connect(tasks[0]), listener.accept()[0] as accepted:
            descriptors.widen_accepted(listener.getsockname())
            widened, usual = (one.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) for one in (accepted, other))
    assert widened > usual


def test_a_worker_goes_on_tending_its_sockets_after_running_out_of_descriptors(tasks, monkeypatch):
    looks = []

    def run_out(name):
        looks.append(name)
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(descriptors, "widen_accepted", run_out)
    routes = PrivateRoutes(Layout(tasks, tasks[0]))
    server = tf.distribute.Server({"worker": ["localhost:0"]}, start=False)
    routes.adopt(int(tf.compat.as_str(server.target).rpartition(":")[2]))
    wait_for(lambda: len(looks) > len(set(looks)))
    routes.close()


def send_with_epoll(connection, data):
    """As gRPC does, which is woken only through the entry that it made at the start."""
    unsent = memoryview(data)
    with select.epoll() as epoll:
        epoll.register(connection, select.EPOLLOUT | select.EPOLLET)
        while unsent:
            try:
                unsent = unsent[os.write(connection.fileno(), unsent[:5000]) :]
            except BlockingIOError:
                assert epoll.poll(200)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_reach_a_workers_socket(tasks):
    folder = SocketFolder()
    program = f"import os, socket; os.chdir({tempfile.tempdir!r}); os.setuid(65534); s = socket.socket(socket.AF_UNIX)"
    path = os.path.join(os.path.basename(folder.path), os.path.basename(folder.socket_of(tasks[0])))
    with folder.listen(tasks[0]):
        folder.publish(tasks[0])
        os.chmod(folder.socket_of(tasks[0]), 0o777)  # as under the most careless umask
        run = subprocess.run([sys.executable, "-c", f"{program}; s.connect({path!r})"], stderr=subprocess.PIPE)
    assert b"PermissionError" in run.stderr


@pytest.mark.parametrize("spoil", ["open", "link", "file", "foreign"])
def test_a_folder_that_is_not_private_is_refused(spoil, tmp_path):
    path = os.path.join(tempfile.gettempdir(), f"pipestages-{os.geteuid()}")
    if spoil == "link":
        os.symlink(tempfile.mkdtemp(), path)
    elif spoil == "file":
        os.close(os.open(path, os.O_CREAT, 0o600))
    elif spoil == "open":
        os.chmod(SocketFolder().path, 0o710)
    elif os.geteuid() == 0:
        os.chown(SocketFolder().path, 65534, 65534)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.raises(UserError, match="only you can enter.*TMPDIR"):
        SocketFolder()


def test_a_live_workers_address_is_refused_and_a_dead_ones_is_taken_over(tasks):
    folder = SocketFolder()
    with folder.listen(tasks[0]):
        for prepare in (lambda _: None, folder.publish):
            prepare(tasks[0])
            with pytest.raises(UserError, match=f"port {tasks[0].port}"):
                folder.listen(tasks[0])
    with folder.listen(tasks[0]):
        folder.publish(tasks[0])
        folder.connect(tasks[0]).close()


@pytest.mark.parametrize("stays", [True, False])
def test_a_call_before_the_port_is_closed_is_never_served(stays, tasks):
    """Depending on its version, gRPC has taken the call by then, or has left it to end with the port."""
    routes = PrivateRoutes(Layout(tasks, tasks[0]))
    server = tf.distribute.Server({"worker": ["localhost:0"]}, start=False)
    port = int(tf.compat.as_str(server.target).rpartition(":")[2])
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/tensorflow.WorkerService/GetStatus").future(b"", timeout=200)
        with contextlib.suppress(grpc.FutureTimeoutError):
            grpc.channel_ready_future(channel).result(1)
            end = time.monotonic() + 3  # a server that has not started need not read what it has accepted
            wait_for(lambda: early_callers._calls_begun() or time.monotonic() > end)
        if not stays:
            channel.close()
        try:
            routes.adopt(port)
        except UserError as error:
            assert f"Someone connected to port {port}" in str(error)
        else:
            assert not early_callers._calls_begun() and (not stays or call.code() == grpc.StatusCode.UNAVAILABLE)


def test_a_worker_that_calls_while_another_starts_is_not_taken_for_a_stranger(tasks, monkeypatch):
    def late(port):
        time.sleep(1.5)
        return early_callers.anyone_called(port)

    first, second = (PrivateRoutes(Layout(tasks, task)) for task in tasks)
    start_server(Layout(tasks, tasks[0]), first)
    peer = Peer(tasks[1], first, interval=0.25)
    monkeypatch.setattr("pipestages.cluster.transport.routes.anyone_called", late)
    start_server(Layout(tasks, tasks[1]), second)
    assert peer.met.wait(200)
    peer.stop_pinging(200)
    peer.gone.set()


class Echo:
    """A tunnel on loopback, before a server that sends back what it gets."""

    def __init__(self, secret, index):
        listener, folder = socket.socket(), SocketFolder()
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        self.task, self.callers = Task("worker", index, *listener.getsockname()), 0
        self.tunnel = Tunnel(str(secret), listener, folder, self.task)
        threading.Thread(target=self._serve, args=[folder.listen(self.task)], daemon=True).start()
        folder.publish(self.task)

    def _serve(self, listener):
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                self.callers += 1
                for data in iter(functools.partial(connection.recv, 1 << 16), b""):
                    connection.sendall(data)


@pytest.fixture
def echoes():
    def start(secret):
        started.append(Echo(secret, len(started)))
        return started[-1]

    started = []
    yield start
    for echo in started:  # as the end of a worker does
        echo.tunnel._control.close()
        assert echo.tunnel._process.wait() == 0


def reply(connection):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        connection.sendall(GREETING)
        return connection.recv(100)
    return b""


def test_a_tunnel_carries_both_ways_at_once_and_outlasts_a_schedulers_signal(echoes, secrets):
    here, there, data = echoes(secrets()), echoes(secrets()), os.urandom(20 << 20)
    there.tunnel._process.send_signal(signal.SIGTERM)
    here.tunnel.knock(there.task)
    with here.tunnel.connect(there.task) as connection, ThreadPoolExecutor(1) as thread:
        thread.submit(connection.sendall, data)
        assert connection.makefile("rb").read(len(data)) == data


def test_a_caller_without_the_secret_never_reaches_the_server(echoes, secrets):
    ours, theirs = echoes(secrets()), echoes(secrets("theirs"))
    for secret in (None, secrets("theirs")):
        careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
        if secret:
            careless.load_cert_chain(str(secret))
        with contextlib.suppress(ssl.SSLError), careless.wrap_socket(
            socket.create_connection(ours.task.endpoint)
        ) as tls:
            assert reply(tls) == b""
    with socket.create_connection(ours.task.endpoint) as plain:
        assert GREETING not in reply(plain)
    with ours.tunnel.connect(theirs.task) as outward:  # nor is anything sent to one who lacks it
        assert reply(outward) == b""
    with pytest.raises(Untrusted):
        ours.tunnel.knock(theirs.task)
    with socket.create_connection(ours.task.endpoint), ours.tunnel.connect(ours.task) as own:  # beside a silent caller
        assert reply(own) == GREETING
    assert (ours.callers, theirs.callers) == (1, 0)


def test_several_hosts_without_a_secret_are_refused_before_a_port_opens(monkeypatch, capsys):
    cluster = {"worker": ["host0:2222", "host1:2222"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}}))
    monkeypatch.setattr("pipestages.cluster.joining.start_server", lambda *_: pytest.fail("a server was started"))
    before = listening()
    assert main(["train"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "`pipestages secret`" in line and "--trusted-network" in line and listening() == before


def test_the_command_writes_a_private_secret_where_workers_look_and_never_replaces_it(secrets, tmp_path, capsys):
    other = secrets().read_bytes()
    assert main(["secret"]) == 0
    (path,) = (tmp_path / "config" / "pipestages").iterdir()
    first = path.read_bytes()
    assert find_secret(None) == str(path) and path.stat().st_mode & 0o777 == 0o600 and first != other
    assert main(["secret", str(path)]) == 0
    assert path.read_bytes() == first and "Kept the secret" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change, mode, message",
    [
        (lambda own, other: own.replace("\n", "\r\n"), 0o400, None),
        (lambda own, other: "\ufeff" + own.strip(), 0o600, None),
        (lambda own, other: own, 0o640, "chmod 600"),
        (lambda own, other: "", 0o600, "not a secret"),
        (lambda own, other: "my password", 0o600, "not a secret"),
        (lambda own, other: own[:-100], 0o600, "not a secret"),
        (lambda own, other: own + other, 0o600, "not a secret"),
        (lambda own, other: own[: own.index("-----BEGIN C")] + other[other.index("-----BEGIN C") :], 0o600, "not a"),
    ],
)
def test_a_copy_of_a_secret_works_or_is_explained(secrets, tmp_path, change, mode, message):
    copy = tmp_path / "copy"
    copy.write_bytes(change(secrets().read_text(), secrets("theirs").read_text()).encode())
    copy.chmod(mode)
    if message:
        with pytest.raises(UserError, match=message):
            find_secret(str(copy))
    else:
        assert find_secret(str(copy)) == str(copy)
