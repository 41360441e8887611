"""What kernels and collectives cost on a cluster. docs/timeline.md gives the sources."""

import math
from typing import NamedTuple

from fsdp_impl.harness.timeline import nccl
from fsdp_impl.harness.timeline.trace import (
    HOST,
    Collective,
    Copy,
    Cost,
    Entry,
    Group,
    Kernel,
    Record,
    Wait,
)

_GIB = 1 << 30
# The shares of a data sheet's figures that a kernel reaches.
_MATMUL, _ATTENTION, _MEMORY = 0.7, 0.45, 0.8
_SHORTEST_KERNEL = 3e-6
_RING_LAPS = {"all-gather": 1, "reduce-scatter": 1, "all-reduce": 2}


class GPU(NamedTuple):
    """A data sheet. Rates are per second, and arithmetic is dense."""

    name: str
    memory: int
    half_flops: float
    float_flops: float
    memory_rate: float
    link_rate: float  # bus bandwidth between the GPUs of a host

    def seconds(self, cost: Cost) -> float:
        """A kernel takes as long as its arithmetic or its memory traffic, whichever is longer."""
        flops = self.half_flops if cost.half else self.float_flops
        computing = cost.flops / (flops * (_ATTENTION if cost.attention else _MATMUL))
        return max(computing, cost.nbytes / (self.memory_rate * _MEMORY), _SHORTEST_KERNEL)


GPUS = {
    gpu.name: gpu
    for gpu in (
        GPU("A100-40GB", 40 * _GIB, 312e12, 19.5e12, 1.555e12, 230e9),
        GPU("A100", 80 * _GIB, 312e12, 19.5e12, 2.039e12, 230e9),
        GPU("H100", 80 * _GIB, 989e12, 67e12, 3.35e12, 360e9),
        GPU("H200", 140 * _GIB, 989e12, 67e12, 4.8e12, 360e9),
        GPU("B200", 179 * _GIB, 2250e12, 75e12, 7.7e12, 720e9),
        GPU("L40S", 45 * _GIB, 362e12, 91.6e12, 0.864e12, 20e9),
        GPU("RTX4090", 24 * _GIB, 165e12, 82.6e12, 1.008e12, 20e9),
    )
}
GIGABIT = 47e9 / 400  # the bytes a second that a collective gets of each Gbit/s
# Out of one host: a 400 Gbit/s card for each GPU, or one for all eight.
NETWORKS = {"fast": 8 * 400 * GIGABIT, "slow": 400 * GIGABIT}


class Host(NamedTuple):
    """The seconds that the CPU takes to issue something."""

    kernel: float = 8e-6
    collective: float = 30e-6
    tensor: float = 5e-6  # for each in a collective, on top
    event: float = 2e-6  # to record one, or to have a stream wait for it
    memory_rate: float = 400e9  # of all its cores, which its ranks share

    def seconds(self, entry: Entry, ranks: int = 1) -> float:
        """Marks and allocations are free."""
        if isinstance(entry, Kernel) and entry.stream == HOST:
            return self.kernel + entry.cost.nbytes * ranks / self.memory_rate
        if isinstance(entry, Collective):
            return self.collective + self.tensor * len(entry.sizes)
        if isinstance(entry, Kernel | Copy):
            return self.kernel
        return self.event if isinstance(entry, Record | Wait) else 0


class Transfer(NamedTuple):
    """A collective or a copy waits out its latency, and then needs a medium for some seconds."""

    latency: float
    seconds: float
    medium: str


class Cluster(NamedTuple):
    """Hosts of equal GPUs, with the ranks numbered host by host."""

    gpu: GPU
    network: float = NETWORKS["fast"]
    gpus_a_host: int = 8
    channels: int = 16  # of each NCCL communicator
    host: Host = Host()
    bus_rate: float = 50e9  # between the host and one GPU, in each direction

    def host_of(self, rank: int) -> int:
        """The number of the host that a global rank is on."""
        return rank // self.gpus_a_host

    def transfer(self, collective: Collective) -> Transfer:
        """Every GPU of a host is in a group like this one, and they share the host's network."""
        group, laps = collective.group, _RING_LAPS.get(collective.kind)
        rate, medium = self.gpu.link_rate, "link"
        if leaving := self._leaving(collective):
            rate, medium = min(rate, self.network / self.gpus_a_host / leaving), "network"
        ring = nccl.Ring(group.size, math.ceil(group.size / self._here(group)), rate, self.channels)
        if laps:
            return Transfer(*nccl.round_the_ring(ring, collective.sizes, laps), medium)
        return Transfer(*nccl.to_each_peer(ring, collective.sent), medium)

    def copy(self, copy: Copy) -> Transfer:
        """The two directions of the bus do not slow each other."""
        way = "to the host" if copy.to_host else "to the GPU"
        return Transfer(_SHORTEST_KERNEL, copy.nbytes / self.bus_rate, way)

    def sent_by_host(self, collective: Collective) -> int:
        """The bytes that cross the network from one host, when each of its GPUs makes this call."""
        return round(collective.sent * self._leaving(collective) * self.gpus_a_host)

    def _here(self, group: Group) -> int:
        """How many of its ranks are on one host."""
        return min(group.size, max(1, self.gpus_a_host // group.stride))

    def _leaving(self, collective: Collective) -> float:
        """The share of what its ranks send that leaves their host."""
        size, here = collective.group.size, self._here(collective.group)
        if here == size:
            return 0
        # A ring leaves a host once. Without one, each rank sends to those elsewhere by itself.
        return 1 / here if collective.kind in _RING_LAPS else (size - here) / (size - 1)


H100S = Cluster(GPUS["H100"])
