"""Separate machines, made of Linux namespaces, on a private network that leads nowhere else.

Each has its own address, name and disk. As on Debian, its own name resolves to loopback.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support import services
from tests.support.relay import relay

NET, STORE_PORT = "10.77.0", 9000


def _inside(holder, *command):
    return ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount", *map(str, command)]


def _shell(holder, script):
    subprocess.run(_inside(holder, "sh", "-ec", script), check=True)


def _new_namespaces(exits):
    """Gives a process that keeps them alive, and ends when its input is closed."""
    command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    exits.enter_context(holder)
    if not holder.stdout.readline():
        pytest.skip("needs the right to make namespaces, which root has")
    return holder


def _listener_in(holder):
    """Only the thread that makes the socket enters the network, and the socket stays there."""

    def listen():
        with open(f"/proc/{holder.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return socket.create_server((f"{NET}.1", STORE_PORT), backlog=128)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(listen).result()


class Host:
    def __init__(self, exits, switch, disk, names, name):
        self._exits, self._switch, self.disk, self.name = exits, switch, disk, name
        self._holder, self.address = _new_namespaces(exits), names[name]
        self._port = f"port{self.address.rpartition('.')[2]}"
        _shell(
            switch,
            f"ip link add {self._port} type veth peer name eth0 netns {self._holder.pid}\n"
            f"ip link set {self._port} master bridge0 up",
        )
        _shell(self._holder, f"hostname {name}; mount -t tmpfs none {disk}")
        known = {"localhost": "127.0.0.1"} | names | {name: "127.0.1.1"}
        self.file("hosts").write_text("".join(f"{ip} {host}\n" for host, ip in known.items()))
        self.file("ray_bootstrap_config.yaml").write_text("{}")  # else Ray asks metadata addresses
        _shell(
            self._holder,
            f"mount --bind {disk}/hosts /etc/hosts; mount -t tmpfs none /dev/shm\n"
            f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up",
        )

    def file(self, name):
        """Where the test finds a file on this host's disk."""
        return Path(f"/proc/{self._holder.pid}/root{self.disk}", name)

    def start(self, command, log, **variables):
        """Runs a command as a container does: as process 1, with no variables but a pod's."""
        env = {key: value for key, value in os.environ.items() if key.startswith("AWS_")}
        env |= {"AWS_ENDPOINT_URL": f"http://{NET}.1:{STORE_PORT}", "RAY_USAGE_STATS_ENABLED": "0"}
        env |= dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], self.disk)
        env |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
        }
        env |= {"PYTHONPATH": str(services.TOOLS.parent), "OMP_NUM_THREADS": "1"}
        container = ["unshare", "--pid", "--kill-child", "--mount-proc", f"--wd={self.disk}"]
        pod = services.start(_inside(self._holder, *container, *command), log, env=env | variables)
        self._exits.callback(services.kill_tree, pod)
        return pod

    def set_link(self, up):
        """Packets are dropped in silence, as when a switch fails."""
        _shell(self._switch, f"ip link set {self._port} {'master bridge0' if up else 'nomaster'}")


def terminate(pod):
    """Sends SIGTERM to the pod's process 1, as Kubernetes does."""
    psutil.Process(pod.pid).children()[0].send_signal(signal.SIGTERM)


@contextmanager
def network(*names):
    """Gives a host for each name. They share nothing but the S3 server of the `s3` fixture."""
    with ExitStack() as exits:
        # Ray makes sockets on a host's disk, whose paths may have only about 100 characters.
        disk = exits.enter_context(tempfile.TemporaryDirectory(prefix="h"))
        switch = _new_namespaces(exits)
        _shell(
            switch,
            f"ip link add bridge0 type bridge; ip address add {NET}.1/24 dev bridge0\n"
            "ip link set bridge0 address 02:00:00:00:00:01 up",
        )
        exits.enter_context(
            relay(_listener_in(switch), urlsplit(os.environ["AWS_ENDPOINT_URL"]).port)
        )
        addresses = {name: f"{NET}.{number}" for number, name in enumerate(names, 2)}
        yield [Host(exits, switch, disk, addresses, name) for name in names]
