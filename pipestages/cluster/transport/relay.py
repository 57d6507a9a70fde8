"""The process that carries one worker's connections to and from other hosts, inside TLS.

    gRPC ── Unix socket ── relay ══ TLS ══ relay ── Unix socket ── server

It is a process so that it never waits for the worker's Python, and it runs as a lone file, on the standard library.
"""

import array
import contextlib
import json
import select
import signal
import socket
import ssl
import sys
import threading
import time
from typing import Any, Callable, Optional, Tuple

READY = b"ready"
_SECONDS_TO_MEET = 15
_MOST_STRANGERS = 256  # callers that have not finished their handshake
_CHUNK = 1 << 18
_IGNORE_DATES = 0x200000  # X509_V_FLAG_NO_CHECK_TIME: a new secret must work on a host whose clock is behind


class Credentials:
    """Both ends prove that they hold the key of one certificate, which is the only one that either trusts."""

    def __init__(self, path: str) -> None:
        self._client, self._server = (
            _context(path, side) for side in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER)
        )

    def call(self, address: Tuple[str, int]) -> ssl.SSLSocket:
        with socket.create_connection(address, _SECONDS_TO_MEET) as connection:
            return self._client.wrap_socket(_without_delay(connection))

    def answer(self, connection: socket.socket) -> ssl.SSLSocket:
        connection.settimeout(_SECONDS_TO_MEET)
        return self._server.wrap_socket(_without_delay(connection), server_side=True)


def _context(path: str, side: Any) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= _IGNORE_DATES
    if hasattr(ssl, "TLSVersion"):
        context.minimum_version = ssl.TLSVersion.TLSv1_2
    else:  # Python 3.6
        context.options |= ssl.OP_NO_TLSv1 | ssl.OP_NO_TLSv1_1
    context.load_cert_chain(path, password="")  # without one, OpenSSL would ask on the terminal
    context.load_verify_locations(path)
    return context


def _without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class _Direction:
    """One way of a connection.

    Attributes:
        awaited: the socket and the poll event that the last `advance` stopped for.
    """

    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self._source, self._sink = source, sink
        self._buffer = memoryview(bytearray(_CHUNK))
        self._unsent = self._buffer[:0]
        self.awaited: Optional[Tuple[socket.socket, int]] = None

    def advance(self) -> None:
        """Moves up to a chunk without waiting. Raises `EOFError` once all has been moved."""
        self.awaited = None
        if not self._unsent:
            self._unsent = self._buffer[: self._fill()]
        if self._unsent:
            sent = self._try(self._sink, select.POLLOUT, self._sink.send, self._unsent)
            self._unsent = self._unsent[sent or 0 :]
            if sent and self._unsent:
                self.awaited = None

    def _fill(self) -> int:
        filled = 0
        while filled < _CHUNK:  # TLS gives one record at a time
            count = self._try(self._source, select.POLLIN, self._source.recv_into, self._buffer[filled:])
            if count == 0 and not filled:
                raise EOFError
            if not count:
                break
            filled += count
        return filled

    def _try(self, end: socket.socket, event: int, move: Callable[[Any], int], data: memoryview) -> Optional[int]:
        try:
            return move(data)
        except ssl.SSLWantReadError:
            self.awaited = end, select.POLLIN
        except ssl.SSLWantWriteError:
            self.awaited = end, select.POLLOUT
        except BlockingIOError:
            self.awaited = end, event
        return None


def _carry(plain: socket.socket, secured: ssl.SSLSocket) -> None:
    """One thread serves both directions, since OpenSSL's connections are not for two."""
    plain.setblocking(False)
    secured.setblocking(False)
    directions = _Direction(plain, secured), _Direction(secured, plain)
    while True:
        for direction in directions:
            direction.advance()
        awaited = [direction.awaited for direction in directions if direction.awaited]
        if len(awaited) == len(directions):
            poll = select.poll()
            for end in {end for end, _ in awaited}:
                poll.register(end, sum({event for other, event in awaited if other is end}))
            poll.poll()


def _call(credentials: Credentials, descriptor: int, address: Tuple[str, int]) -> None:
    plain = socket.socket(socket.AF_UNIX, fileno=descriptor)
    with contextlib.suppress(OSError, EOFError), plain, credentials.call(address) as secured:
        _carry(plain, secured)


def _answer(credentials: Credentials, caller: socket.socket, server: str, places: threading.Semaphore) -> None:
    with contextlib.suppress(OSError, EOFError), caller:
        try:
            secured = credentials.answer(caller)
        finally:
            places.release()
        with secured, socket.socket(socket.AF_UNIX) as plain:
            plain.connect(server)
            _carry(plain, secured)


def _accept(credentials: Credentials, listener: socket.socket, server: str) -> None:
    places = threading.Semaphore(_MOST_STRANGERS)
    while places.acquire():
        try:
            _start(_answer, credentials, listener.accept()[0], server, places)
        except (OSError, RuntimeError):  # out of descriptors or threads, for now
            places.release()
            time.sleep(0.1)


def _start(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def main(secret: str, server: str, family: str, listening: str) -> None:
    """Standard input is a socket, on which the worker sends an address with each connection. Its end is the relay's."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process, and the run still has to save
    credentials, worker = Credentials(secret), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=0)
    listener = socket.socket(int(family), fileno=int(listening))
    for inherited in (worker, listener):
        inherited.setblocking(True)
    _start(_accept, credentials, listener, server)
    worker.send(READY)
    while True:
        address, attached, _, _ = worker.recvmsg(1024, socket.CMSG_SPACE(4))
        if not address:
            return
        for _, _, descriptors in attached:
            _start(_call, credentials, array.array("i", descriptors)[0], tuple(json.loads(address)))


if __name__ == "__main__":
    main(*sys.argv[1:])
