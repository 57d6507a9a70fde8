"""A program that has no secret. It greets a port as gRPC does, and prints whether a gRPC server answered."""

import socket
import sys

GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS = b"\4\0\0\0\0\0"  # how a server's first frame goes on after its length


def command(host, port):
    return [sys.executable, "-I", __file__, host, str(port)]


def is_answered(host, port):
    try:
        with socket.create_connection((host, port), 200) as connection:
            connection.sendall(GREETING)
            return connection.makefile("rb").read(9)[3:] == _SETTINGS
    except ConnectionError:
        return False


if __name__ == "__main__":
    print("answered" if is_answered(sys.argv[1], int(sys.argv[2])) else "turned away")
