"""How long NCCL takes for a call. docs/timeline.md gives the sources.

A communicator has several *channels*: rings that work side by side, each with an equal share of
the bandwidth. NCCL sorts the tensors of a call by size and pours them into the channels by bytes.
A channel then takes its parts round the ring one after another, and pays the ring's latency for
each. So a call lasts as long as its busiest channel, here the first with three trips:

    channel    0          1        2        3
    tensors   [a b c-]   [-c d-]  [--d--]  [--d--]
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LAUNCH = 1e-5  # seconds until a call's kernel has begun
_CELL = 32 << 10  # tensors are cut among channels in cells of so many bytes
_CLASS_RATIO = 4  # tensors within this factor in size get one protocol
_LL_RATES = (141e9, 45e9, 35e9)  # the most that LL reaches on one host, on two, and on more
_LL128_RATE = 36.7e9  # and LL128 on one channel


class Ring(NamedTuple):
    """The ranks of a communicator."""

    ranks: int
    hosts: int
    rate: float  # bytes a second on its slowest link
    channels: int


class Duration(NamedTuple):
    """A call waits out its latency, and then needs its link for some seconds."""

    latency: float
    seconds: float


class _Protocol(NamedTuple):
    trip: float  # seconds of latency, once round the ring
    rate: float
    weight: int  # how many bytes NCCL counts for one when it fills the channels


def round_the_ring(ring: Ring, sent: Sequence[int], laps: int = 1) -> Duration:
    """A collective that sends so many bytes of each tensor. An all-reduce makes two `laps`."""
    tensors = list(_with_protocols(ring, sorted(sent), laps))
    traffic = [max(_CELL, nbytes * protocol.weight) for nbytes, protocol in tensors]
    room, channel, used = sum(traffic) / ring.channels, 0, 0
    latency, seconds = [_LAUNCH] * ring.channels, [0.0] * ring.channels
    for (nbytes, protocol), size in zip(tensors, traffic, strict=True):
        left = size
        while left:
            is_last = channel == ring.channels - 1
            part = left if is_last else min(left, math.ceil((room - used) / _CELL) * _CELL)
            latency[channel] += protocol.trip
            seconds[channel] += nbytes * part / size / (protocol.rate / ring.channels)
            left, used = left - part, used + part
            if used >= room and not is_last:
                channel, used = channel + 1, 0
    return max(map(Duration, latency, seconds), key=sum)


def to_each_peer(ring: Ring, sent: int) -> Duration:
    """Bytes that go straight to the other ranks, of which a channel serves one at a time."""
    turns = math.ceil((ring.ranks - 1) / ring.channels)
    return Duration(_LAUNCH + turns * (14e-6 if ring.hosts > 1 else 3.4e-6), sent / ring.rate)


def _with_protocols(ring: Ring, sizes: list[int], laps: int) -> Iterator[tuple[int, _Protocol]]:
    """Each class of ascending `sizes` gets the protocol that NCCL expects to be quickest for it."""
    protocols, trips = _protocols(ring, laps), math.ceil(len(sizes) / ring.channels)
    while sizes:
        alike = [size for size in sizes if size < _CLASS_RATIO * max(1, sizes[0])]
        total, sizes = sum(alike), sizes[len(alike) :]
        _, quickest = min((trips * each.trip + total / each.rate, each) for each in protocols)
        yield from ((size, quickest) for size in alike)


def _protocols(ring: Ring, laps: int) -> list[_Protocol]:
    """LL, LL128 and Simple."""

    def trip(link_hop: float, network_hop: float) -> float:
        return laps * ((ring.ranks - ring.hosts) * link_hop + (ring.hosts - 1) * network_hop)

    ll_rate = min(ring.rate / 2, _LL_RATES[min(ring.hosts, len(_LL_RATES)) - 1])
    return [
        _Protocol(trip(1e-6 if ring.hosts > 1 else 0.6e-6, 2.7e-6), ll_rate, weight=4),
        _Protocol(trip(1.9e-6, 4e-6), min(0.92 * ring.rate, ring.channels * _LL128_RATE), 1),
        _Protocol(trip(3.4e-6, 14e-6), ring.rate, 1),
    ]
