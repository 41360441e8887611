"""Which ranks share a host, and the process groups within and across hosts.

[Note: The host tier]
Take a mesh of H hosts with L ranks each. A rank's *column* of a tensor is the pieces of all ranks
that have its place on their host. That is 1/L of the tensor. With two hosts of two ranks:

    piece of rank     0   1 | 2   3
    column of 0, 2    x     | x
    column of 1, 3        x |     x

An all-gather then has two stages: each rank gathers its column across the hosts, and the ranks of
a host gather each other's columns. A reduce-scatter takes the same two in reverse. A column of
weights can be kept, and columns of gradients can be added up, so that the stage on the slow network
runs once in a step. Shards stay where a flat mesh has them.
"""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

import torch.distributed as dist
from torch import Tensor

from fsdp_impl import process
from fsdp_impl.comm.cpu.links import link_up
from fsdp_impl.comm.mesh import DataMesh, own_group
from fsdp_impl.comm.settings import Settings
from fsdp_impl.comm.wire import Wire


class Survey(NamedTuple):
    """What the ranks of a mesh have told each other of their hardware."""

    host_of: Mapping[int, object]  # by global rank
    device_bytes: int  # of the smallest device

    @classmethod
    def take(cls, mesh: DataMesh, settings: Settings) -> "Survey":
        """Every rank of the mesh must call it."""
        ours = _host_name(), settings.memory(mesh.device).total
        notes = mesh.team.exchange(ours) or dict.fromkeys(mesh.ranks, ours)
        host_of = settings.host_of or (lambda rank: notes[rank][0])
        return cls({rank: host_of(rank) for rank in notes}, min(size for _, size in notes.values()))

    def ranks_per_host(self, mesh: DataMesh) -> int:
        """How many neighbouring shards lie on each host. 1 if the hosts are not all alike."""
        lengths: set[int] = set()
        for first in range(0, mesh.size, mesh.shards):
            row = sorted(mesh.ranks[first : first + mesh.shards])  # as a process group orders it
            hosts = list(map(self.host_of.get, row))
            lengths.update(len(list(run)) for _, run in groupby(hosts))
        return lengths.pop() if len(lengths) == 1 else 1


class HostTier:
    """A mesh whose shards lie on several hosts, as many on each. See [Note: The host tier]."""

    def __init__(self, mesh: DataMesh, per_host: int, settings: Settings) -> None:
        self.hosts, self.per_host = mesh.shards // per_host, per_host
        self.host, self.place = divmod(mesh.shard_rank, per_host)  # of this rank
        self._mesh, self._settings = mesh, settings

    @cached_property
    def within(self) -> Wire:
        """To the ranks of this host. They must all first ask for it at the same point."""
        group = cast(dist.ProcessGroup, self._mesh.near_group(self.per_host))
        link_up(self._mesh, group)
        return self._wire(group)

    @cached_property
    def across(self) -> Wire:
        """To the ranks with this one's column. They must all first ask for it at the same point."""
        shards = self._mesh.groups[-1]
        ranks = dist.get_process_group_ranks(shards)[self.place :: self.per_host]
        return self._wire(own_group("column", ranks, shards, self._mesh.device))

    def by_host(self, flat: Tensor) -> Tensor:
        """The pieces of all ranks, or those of one column, as a row for each host."""
        return flat.view(self.hosts, flat.numel() // self.hosts)

    def slices(self, messages: Sequence[Tensor]) -> list[Tensor]:
        """Each host's part of each message. It holds one piece of every column."""
        return [row for message in messages for row in self.by_host(message).unbind()]

    def column_of(self, pieces: Tensor) -> Tensor:
        """The view of all ranks' `pieces` that is this rank's column, with a row for each host."""
        size = pieces.numel() // self._mesh.shards
        return pieces.view(self.hosts, self.per_host, size)[:, self.place]

    def _wire(self, group: dist.ProcessGroup) -> Wire:
        if self._mesh.device.type == "cpu":
            process.calm_gloo()
        return self._settings.wire(group, self._mesh.backend, self._settings.allocate)


def _host_name() -> tuple[str, str]:
    """Containers on different machines may have one name, but not one boot id."""
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname(), boot
