"""What kernels and collectives cost on a cluster. docs/timeline.md gives the sources."""

import math
from typing import NamedTuple

from fsdp_impl.harness.timeline.trace import Collective, Cost

_GIB = 1 << 30
# The shares of a data sheet's figures that a kernel reaches.
_MATMUL, _ATTENTION, _MEMORY = 0.7, 0.45, 0.8
_SHORTEST_KERNEL = 3e-6
_CHANNELS = 16  # the tensors of one call go round the ring side by side, this many at a time
_LAUNCH = 1e-5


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
# Bytes a second out of one host: a 400 Gbit/s card for each GPU, or one for all eight.
NETWORKS = {"fast": 8 * 47e9, "slow": 47e9}


class _Protocol(NamedTuple):
    """One of NCCL's: the seconds of a hop, and the share of the bandwidth that carries data."""

    link_hop: float
    network_hop: float
    efficiency: float


_PROTOCOLS = (
    _Protocol(0.6e-6, 2.7e-6, 0.5),
    _Protocol(1.9e-6, 4e-6, 0.92),
    _Protocol(3.4e-6, 14e-6, 1.0),
)


class Transfer(NamedTuple):
    """A collective waits out its latency, and then needs a medium for some seconds."""

    latency: float
    seconds: float
    medium: str


class Cluster(NamedTuple):
    """Hosts of equal GPUs, with the ranks numbered host by host."""

    gpu: GPU
    network: float = NETWORKS["fast"]
    host: int = 8  # GPUs

    def transfer(self, collective: Collective) -> Transfer:
        """A ring, in the protocol that is quickest for the size."""
        group = collective.group
        here = min(group.size, max(1, self.host // group.stride))  # of its ranks, on one host
        hosts = math.ceil(group.size / here)
        rate, medium = self.gpu.link_rate, "link"
        if hosts > 1:  # every GPU of the host is in a group like it, and they share the network
            rate, medium = min(rate, self.network * here / self.host), "network"
        laps = math.ceil(collective.tensors / _CHANNELS) * (1 + (collective.kind == "all-reduce"))
        choices = (
            Transfer(
                _LAUNCH + laps * ((group.size - hosts) * link_hop + (hosts - 1) * network_hop),
                collective.sent / (rate * efficiency),
                medium,
            )
            for link_hop, network_hop, efficiency in _PROTOCOLS
        )
        return min(choices, key=lambda each: each.latency + each.seconds)
