"""Messages between CPU ranks on one host, which the receiver copies from the sender's memory.

That is one copy where a socket makes two, and it needs no buffer. Only addresses go through a Unix
socket. A thread does the work, so that a message arrives whatever the receiver does meanwhile.
A group is linked when it is first sharded over, for all its ranks or for none.
"""

import ctypes
import marshal
import os
import secrets
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from fsdp_impl import process
from fsdp_impl.comm.agreement import Peers
from fsdp_impl.comm.cpu import peer_memory
from fsdp_impl.comm.cpu.peer_memory import Span
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.team import Team

SWITCH = "FSDP_IMPL_SHARED_MEMORY"


class Swap:
    """What two ranks send each other in one exchange. It holds the tensors until both have read."""

    def __init__(self, timeout: timedelta) -> None:
        self.sends: list[Tensor] = []
        self.receives: list[Tensor] = []
        self._timeout, self._error = timeout.total_seconds(), ""
        self._running = threading.Lock()  # Ctrl-C could leave an Event locked
        self._running.acquire()

    def end(self, error: str = "") -> None:
        """Let the tensors go, and whoever waits go on."""
        self.sends, self.receives, self._error = [], [], error
        self._running.release()

    def wait(self) -> None:
        """Block until it has ended."""
        if not self._running.acquire(timeout=self._timeout):
            raise dist.DistNetworkError(f"Timed out after {self._timeout:g} s.")
        self._running.release()
        if self._error:
            raise dist.DistNetworkError(self._error)


Link = SimpleQueue[Swap | None]  # to one peer. None closes it.


class _Address(NamedTuple):
    """Where a rank listens, and where its memory holds that name."""

    rank: int  # in the group
    pid: int
    name: bytes
    name_at: int


def link_up(mesh: DataMesh, *others: dist.ProcessGroup | None) -> None:
    """Link the ranks of each group of the mesh, and of `others`, if all can. Each calls it."""
    if (mesh.backend, mesh.device.type) != ("gloo", "cpu"):
        return
    for group in (*mesh.groups, *others):
        if group is not None and group.size() > 1 and group not in linked:
            ends = connect_on_host(Team.over([group]), group.rank(), group.size())
            links = {peer.rank: _start(end, peer, group.rank()) for peer, end in ends.items()}
            linked[group] = links
            for link in links.values():
                weakref.finalize(group, link.put, None).atexit = False


def connect_on_host(team: Peers, rank: int, size: int) -> dict[_Address, Connection]:
    """To every peer. Empty if any rank is on another host, or may not read another's memory."""
    name = ctypes.create_string_buffer(secrets.token_hex(16).encode())
    ours = _Address(rank, os.getpid(), name.value, ctypes.addressof(name))
    ends: dict[_Address, socket.socket] = {}

    def all_say(yes: bool) -> bool:
        return not team.largest(not yes)[0]

    with ExitStack() as opened:
        door = None
        with suppress(OSError):
            if process.glibc() and os.environ.get(SWITCH) != "0":
                door = opened.enter_context(_listen(ours, size))
        if not all_say(door is not None) or door is None:
            return {}
        peers = [each for each in team.exchange(ours).values() if each != ours]
        with suppress(OSError):
            for peer in (each for each in peers if each.rank < ours.rank):
                (end := opened.enter_context(socket.socket(socket.AF_UNIX))).setblocking(False)
                end.connect(_path(peer))
                if _is_readable(peer, end):
                    ends[peer] = end
        if not all_say(len(ends) == ours.rank):
            return {}
        with suppress(OSError):  # until nobody is left at the door
            while end := opened.enter_context(door.accept()[0]):
                ends.update({peer: end for peer in peers if _is_readable(peer, end)})
        if not all_say(len(ends) == len(peers)):
            return {}
        for end in ends.values():
            end.setblocking(True)
        return {peer: Connection(end.detach()) for peer, end in ends.items()}


def _path(address: _Address) -> bytes:
    """An abstract one: it leaves no file, and only this network namespace can reach it."""
    return b"\0fsdp_impl/" + address.name


def _listen(address: _Address, ranks: int) -> socket.socket:
    door = socket.create_server(_path(address), family=socket.AF_UNIX, backlog=ranks)
    door.setblocking(False)
    return door


def _is_readable(peer: _Address, end: socket.socket) -> bool:
    """The kernel must say that `peer` is at the other end, and let us read its memory."""
    pid, _, _ = struct.unpack("3i", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    found = ctypes.create_string_buffer(size := len(peer.name))
    if pid == peer.pid:
        peer_memory.read(pid, [(peer.name_at, size)], [(ctypes.addressof(found), size)])
    return found.raw == peer.name


def _start(connection: Connection, peer: _Address, rank: int) -> Link:
    link: Link = SimpleQueue()
    args = link, connection, peer, peer.rank < rank
    threading.Thread(target=_serve, args=args, name="fsdp_impl link", daemon=True).start()
    return link


def _serve(link: Link, connection: Connection, peer: _Address, speaks_first: bool) -> None:
    """Closing the connection tells the peer of a failure, which holds for all later swaps."""
    failure = ""
    with connection:
        for swap in iter(link.get, None):
            try:
                if not failure:
                    _carry_out(swap, connection, peer.pid, speaks_first)
            except Exception as error:
                failure = f"The link to process {peer.pid} on this host broke: {error!r}"
                connection.close()
            swap.end(failure)


def _carry_out(swap: Swap, connection: Connection, pid: int, speaks_first: bool) -> None:
    offer, rooms = marshal.dumps(_spans(swap.sends)), _spans(swap.receives)
    # If both spoke at once, two long lists could fill the socket.
    if speaks_first:
        connection.send_bytes(offer)
    offered = marshal.loads(connection.recv_bytes())
    if not speaks_first:
        connection.send_bytes(offer)
    if (sizes := [size for _, size in offered]) != [size for _, size in rooms]:
        raise ValueError(f"messages of {sizes} bytes were sent, but others were expected")
    peer_memory.read(pid, offered, rooms)
    connection.send_bytes(b"")
    connection.recv_bytes()


def _spans(tensors: Sequence[Tensor]) -> list[Span]:
    return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]


# By group, then by peer.
linked: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, Link]] = weakref.WeakKeyDictionary()
