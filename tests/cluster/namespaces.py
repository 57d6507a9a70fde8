"""Two machines, made of two new network namespaces and a cable between them. Neither has a way to any real network.

Run as a program, it launches two workers on one machine and prints who can reach them. It needs no tool and no
privilege, only a kernel that lets users make namespaces.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

from pipestages.cluster.confinement import confine
from pipestages.errors import UserError

UNAVAILABLE = 77
HERE, THERE = "192.0.2.1", "192.0.2.2"
_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000

# Worker 1 is the control: it leaves its server open, as TensorFlow does.
WORKER = """
import json, os, time
import pipestages as ps
is_control = json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1
cluster = ps.join_cluster(trusted_network=True) if is_control else ps.join_cluster()
print(*(worker.address.rpartition(":")[2] for worker in cluster.workers))
time.sleep(600)
"""


def unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "unshare: " + os.strerror(ctypes.get_errno()))


def add_cable(namespace):
    """`ip link add here type veth peer name there netns NAMESPACE`, in the terms of rtnetlink(7)."""

    def attribute(kind, data):
        return struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)

    link = bytes(16)
    far_end = link + attribute(3, b"there\0") + attribute(28, struct.pack("I", namespace))
    body = link + attribute(3, b"here\0") + attribute(18, attribute(1, b"veth") + attribute(2, attribute(1, far_end)))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), 16, 0x605, 1, 0) + body)
        (error,) = struct.unpack_from("i", kernel.recv(4096), 16)
    if error:
        raise OSError(-error, "veth: " + os.strerror(-error))


def bring_up(handle, interface, address):
    """SIOCSIFADDR and SIOCSIFFLAGS of netdevice(7), in the namespace of the socket `handle`."""
    fcntl.ioctl(handle, 0x8916, struct.pack("16sHH4s16x", interface, socket.AF_INET, 0, socket.inet_aton(address)))
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", interface, 1))


def move_here():
    """Returns sockets on the other machine: a socket stays in the namespace in which it was made."""
    user, group = os.geteuid(), os.getegid()
    unshare(_NEW_USER | _NEW_NETWORK)
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        Path("/proc/self", name).write_text(text)
    outsiders, there = [socket.socket() for _ in range(4)], os.open("/proc/self/ns/net", os.O_RDONLY)
    unshare(_NEW_NETWORK)
    add_cable(there)
    bring_up(outsiders.pop(), b"there", THERE)
    bring_up(socket.socket(), b"here", HERE)
    bring_up(socket.socket(), b"lo", "127.0.0.1")
    return outsiders


def outcome(client, host, port):
    client.settimeout(60)
    try:
        client.connect((host, port))
    except OSError as error:
        return type(error).__name__
    return "connected"


def early_visit(outsider):
    """What `confine` says to a connection that came before it, and has not even been accepted."""
    with socket.socket() as listener:
        listener.bind(("", 0))
        listener.listen()
        outsider.connect((HERE, listener.getsockname()[1]))
        try:
            return confine(listener.getsockname()[1])
        except UserError as error:
            return str(error)


def main():
    try:
        outsiders = move_here()
    except OSError as error:
        print(error)
        return UNAVAILABLE
    Path("worker.py").write_text(WORKER)
    command = [sys.executable, "-m", "pipestages", "launch", "--workers", "2", "--worker-timeout", "200", "worker.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher, contextlib.ExitStack() as stack:
        stack.callback(launcher.kill)
        ports = list(map(int, launcher.stdout.readline().split()[2:]))
        seen = {
            "here": [outcome(socket.socket(), "127.0.0.1", port) for port in ports],
            "there": [outcome(outsiders.pop(), HERE, port) for port in ports],
        }
    print(json.dumps({**seen, "early": early_visit(outsiders.pop())}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
