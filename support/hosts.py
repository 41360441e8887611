"""Hosts on one Linux machine, each a network namespace with a host name of its own.

    host0: eth0 --- port0 [bridge] port1 --- eth0 :host1

The kernel limits and counts what each `eth0` sends. Ranks of one host talk over its loopback, which
has no limit. Nothing leads to the machine's own network, and nothing needs root.

A namespace lasts only as long as a process is in it. Each has one that reads from a pipe of the
caller's, so all are gone when the caller is, however it ends.
"""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

DEVICE = "eth0"
_KINDS = ("user", "net", "uts")  # the first gives the right to enter the others


@dataclass(frozen=True)
class Host:
    """It can be sent to another process."""

    number: int
    holder: int  # the process that keeps its namespaces

    @property
    def address(self):
        return f"192.0.2.{self.number + 1}"  # of the block that is reserved for examples

    @property
    def prefix(self):
        """The words that make a command run on this host."""
        return [*_inside(self.holder), "--uts", "env", f"GLOO_SOCKET_IFNAME={DEVICE}"]

    def enter(self):
        """Move this process there. It must have one thread, and no process group yet."""
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in _KINDS:
            with open(f"/proc/{self.holder}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
        os.environ["GLOO_SOCKET_IFNAME"] = DEVICE


def bytes_sent():
    """All that has left the host of this process so far, headers included."""
    lines = (line.partition(":") for line in Path("/proc/self/net/dev").read_text().splitlines())
    (counters,) = (counters for name, _, counters in lines if name.strip() == DEVICE)
    return int(counters.split()[8])


@contextmanager
def hosts(count, megabits=None):
    """Yields `count` hosts, each of which can send so many `megabits` a second."""
    with ExitStack() as stack:
        switch = stack.enter_context(_holding(["unshare", "--map-root-user", "--net"]))
        _run(_inside(switch), "ip link add switch up type bridge")
        made = []
        for number in range(count):
            holder = stack.enter_context(_holding([*_inside(switch), "unshare", "--net", "--uts"]))
            made.append(host := Host(number, holder))
            cable = f"type veth peer name {DEVICE} netns {holder}"
            _run(_inside(switch), f"ip link add port{number} up master switch {cable}")
            _run(host.prefix, f"hostname host{number}")
            _run(host.prefix, f"ip address add {host.address}/24 dev {DEVICE}")
            _run(host.prefix, f"ip link set {DEVICE} up")
            _run(host.prefix, "ip link set lo up")
            if megabits is not None:
                # The queue is long enough to drop nothing, so no byte is sent twice.
                limit = f"tbf rate {megabits}mbit burst 256kb latency 1s"
                _run(host.prefix, f"tc qdisc add dev {DEVICE} root {limit}")
        yield made


@cache
def why_not():
    """What keeps this machine from making hosts, or None."""
    try:
        with hosts(1, megabits=1):
            return None
    except OSError as error:
        return f"hosts need unshare, nsenter, ip, tc and the right to make namespaces: {error}"


def _inside(holder):
    return ["nsenter", f"--target={holder}", "--user", "--preserve-credentials", "--net"]


@contextmanager
def _holding(unshare):
    """Yields the id of a process in the namespaces that the command `unshare` makes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*unshare, "sh", "-c", "echo && exec cat"], text=True, **pipes) as holder:
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().strip())
        try:
            yield holder.pid
        finally:
            holder.kill()  # a child that the caller has forked may have the pipe too


def _run(prefix, command):
    done = subprocess.run([*prefix, *command.split()], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{command}: {done.stderr.strip()}")
