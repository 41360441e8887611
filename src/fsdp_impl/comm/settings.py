"""The parts and sizes that the engine is run with. They can change only the order of sums.

A unit keeps those that were in force when it was sharded. Passes run with those of the root.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from fsdp_impl._torch import distributed as c10d
from fsdp_impl.comm import buffers
from fsdp_impl.comm.bus import HostBus
from fsdp_impl.comm.collective import Collective
from fsdp_impl.comm.direct import Direct
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.transport import Transport
from fsdp_impl.comm.wire import Wire
from fsdp_impl.errors import FSDPError


class Sizes(NamedTuple):
    """Limits that trade memory against messages, in bytes. They must be the same on every rank."""

    # A parameter this large is its own message, received in place; smaller ones are packed.
    alone: int = 1 << 20
    # The same on the collective transport, for one rank's piece of the parameter. Between two
    # ranks, a piece of `alone` is enough.
    alone_piece: int = 8 << 20
    # Neighbouring units share their messages while together they are no larger than this.
    merge: int = 8 << 20
    # With reshard_after_forward=None, this much of the last-used weights waits for the backward.
    # None does if the activations that a forward saves are over twice as large.
    keep: int = 32 << 20
    # A unit larger than this is cut in two, so that half its gradients are sent while the rest are
    # computed. On the collective transport only a root is, unless `keep_gathered` is 0.
    split: int = 16 << 20
    # Under CPU offload, this much of the gradients may be on its way before the host takes any.
    downloading: int = 1 << 28
    # On a ring of more ranks than this, two units are gathered in one message if a rank's share
    # of each is no larger than `paired`.
    short_ring: int = 8
    paired: int = 1 << 20


@dataclass(frozen=True)
class Settings:
    """What `plan`, benchmarks and tests replace, by sharding inside `using`."""

    wire: Callable[[ProcessGroup, str, buffers.Allocator], Wire] = Wire
    bus: Callable[[torch.device], HostBus | None] = HostBus.of
    allocate: buffers.Allocator = buffers.empty
    memory: Callable[[torch.device], buffers.Memory] = buffers.memory_of
    host_of: Callable[[int], object] | None = None  # by global rank; None asks the ranks
    sizes: Sizes = Sizes()  # noqa: RUF009 (a tuple)
    audit: str | None = None  # None leaves it to `audit_mode`
    allow_meta: bool = False  # whether a model may run with shards that have no memory
    patience: float = 15.0  # seconds that an exception waits for its pass to be wound down

    def audit_mode(self) -> str:
        """How often weights are compared with their shards, to find writes through `.data`."""
        mode = self.audit or os.environ.get("FSDP_IMPL_AUDIT") or "sampled"
        if mode not in ("sampled", "always", "off"):
            raise FSDPError(f'FSDP_IMPL_AUDIT must be "sampled", "always" or "off", not {mode!r}.')
        return mode

    def transport_on(self, backend: str, device: torch.device) -> Transport:
        """The transport that the environment names, or the backend's best."""
        # Gloo's reduce-scatter is a whole all-reduce, several times slower than sending the pieces.
        default = "direct" if (backend, device.type) == ("gloo", "cpu") else "collective"
        name = os.environ.get("FSDP_IMPL_TRANSPORT") or default
        if name not in ("direct", "collective"):
            raise FSDPError(f'FSDP_IMPL_TRANSPORT must be "direct" or "collective", not {name!r}.')
        if name == "direct":
            return Direct(self.sizes.alone)
        return Collective(self.sizes.alone_piece, alone_half=self.sizes.alone)


_in_force = ContextVar("fsdp_impl settings", default=Settings())  # noqa: B039 (frozen)


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Change fields of the `Settings` for the units that are made inside."""
    token = _in_force.set(replace(_in_force.get(), **changes))
    try:
        yield
    finally:
        _in_force.reset(token)


def settings_for(mesh: DataMesh) -> Settings:
    """Those in force, less what needs real values if the mesh's groups carry none."""
    real = c10d.carries_data(mesh.groups[-1], mesh.device)
    return _in_force.get() if real else replace(_in_force.get(), audit="off", allow_meta=True)
