"""Two hosts on this machine: network namespaces with one link between them, and no route out."""

import contextlib
import ctypes
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from testbed.waiting import eventually

_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    name: str
    ip: str

    def command(self, *arguments):
        """Run there, and under that host name, by which the planner tells hosts apart."""
        named = "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name
        return "ip", "netns", "exec", self.name, *named, *map(str, arguments)

    @contextlib.contextmanager
    def entered(self):
        """The sockets that this thread opens meanwhile are that host's."""
        with (
            Path("/proc/thread-self/ns/net").open("rb") as home,
            Path("/run/netns", self.name).open("rb") as there,
        ):
            _enter(there)
            try:
                yield
            finally:
                _enter(home)

    def set_link(self, state):
        _ip("-n", self.name, "link", "set", "eth0", state)

    def pids(self):
        """Of the processes that were started there."""
        return {int(pid) for pid in _ip("netns", "pids", self.name).split()} - {os.getpid()}


@contextlib.contextmanager
def two_hosts():
    a, b = hosts = [Host(f"evener-{os.getpid()}-{n}", f"10.77.0.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host.name)
            stack.callback(_remove, host)
        _ip("-n", a.name, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", b.name)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.ip}/30", "dev", "eth0")
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.set_link("up")
            assert "default" not in _ip("-n", host.name, "route")
        yield a, b


def _remove(host):
    def is_empty():
        for pid in (pids := host.pids()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    eventually(is_empty)
    _ip("netns", "delete", host.name)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout
