"""Which card and backend each rank gets, also when there are more ranks than cards.

NCCL refuses two ranks on one card of one host. It knows a host by `NCCL_HOSTID`, so ranks that
each have their own may share a card, and then talk by socket. A probe finds out whether that works
on this machine. If it does not, they use gloo.
"""

import os
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.launch import devices

# Holds the probe's result, so that child processes need no probe. A user may set it too.
VARIABLE = "FSDP_IMPL_SHARED_CARD"
PROBE_SECONDS = 30.0

_probing = threading.Lock()


class RankDevice(NamedTuple):
    """One rank's card, its backend, and the variables that it must start with."""

    card: int
    backend: str
    environ: dict[str, str]


class SharedCard(NamedTuple):
    """The backend of ranks that share a card, and why, if that is gloo."""

    backend: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}" if self.reason else self.backend


def as_a_host(rank: int) -> dict[str, str]:
    """The variables that make NCCL take a rank for a host with nothing but sockets."""
    return {
        "NCCL_HOSTID": f"fsdp-impl-rank-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",  # or "hosts" on one NVLink fabric are joined up again
    }


def rank_devices(world: int, cards: int, backend: str) -> list[RankDevice]:
    """Ranks take the cards in turn."""
    as_hosts = cards < world and backend != "gloo"
    return [
        RankDevice(rank % cards, backend, as_a_host(rank) if as_hosts else {})
        for rank in range(world)
    ]


def communicate(device: str) -> None:
    """The probe's work on each of two ranks. NCCL connects anew for sends and receives."""
    rank = dist.get_rank()
    mine = torch.full((1024,), rank + 1.0, device=device)
    total, theirs = mine.clone(), torch.zeros_like(mine)
    dist.all_reduce(total)
    swap = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    if not torch.equal(mine + theirs, total) or total[0] != 3:
        raise RuntimeError("wrong values arrived")


def decide(device: str, probe: Callable[[str], str | None]) -> SharedCard:
    """What `VARIABLE` says. If it is not set, `probe` is called, which returns what went wrong."""
    native = devices.backend(device)
    with _probing:
        if not os.environ.get(VARIABLE):
            failure = probe(device)
            os.environ[VARIABLE] = str(SharedCard("gloo", failure)) if failure else native
            if failure:
                warnings.warn(f"Ranks that share a card use gloo: {failure}", stacklevel=1)
    backend, _, reason = os.environ[VARIABLE].partition(": ")
    if backend == native:
        return SharedCard(native)
    if backend != "gloo":
        raise UsageError(f"{VARIABLE} must be {native} or gloo, not {backend!r}")
    return SharedCard("gloo", reason or f"{VARIABLE} asks for it")
