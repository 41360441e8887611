"""Making a private gloo group, also on a cluster where only NCCL has been set up."""

import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fsdp_impl._torch import distributed as c10d
from fsdp_impl.errors import FSDPError

_ADVICE = (
    "Set GLOO_SOCKET_IFNAME to a network interface by which the hosts reach each other, as "
    "`ip address` lists them. With model.set_static_graph(), training needs no such connection."
)


def cannot_connect(cause: BaseException) -> FSDPError:
    return FSDPError(
        f"Every rank is there, but rank {dist.get_rank()} cannot connect to the others over gloo, "
        f"which carries small messages between the hosts. {_ADVICE} The cause: {cause}"
    )


def meet(store: dist.Store, size: int, timeout: timedelta) -> str:
    """Wait until all `size` ranks are there. Returns an address of this host that they can reach.

    That is the one by which it reaches the store, or none if the store is a file. Gloo would go
    by the host's name, which often leads to a loopback address or a wrong network.
    """
    server = innermost(store)
    address = _address_towards(server.host) if isinstance(server, dist.TCPStore) else ""
    on_loopback = bool(address) and ipaddress.ip_address(address).is_loopback
    if address and not on_loopback:
        store.set("an outside address", address)
    if store.add("arrived", 1) % size == 0:
        store.set("all arrived", "")
    store.wait(["all arrived"], timeout)
    if on_loopback and store.check(["an outside address"]):  # the store's own host, among others
        return _address_towards(store.get("an outside address").decode())
    return address


def innermost(store: Any) -> Any:
    """The store below all prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def anyone_waits(store: dist.Store) -> bool:
    """Whether some rank has come to `meet`."""
    with suppress(dist.DistError):  # the store has ended with its host
        return store.check(["arrived"])
    return False


def connect(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """Two ranks connect when they first talk, so that a large job does not connect every pair."""
    try:
        return c10d.gloo_group(store, rank, size, _device(address), timeout)
    except RuntimeError as error:
        raise cannot_connect(error) from error


def _device(address: str) -> Any:
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return c10d.gloo_device(interface=chosen.split(",")[0])
    for interface in _interfaces_of_nccl():
        with suppress(RuntimeError):  # it has no address
            return c10d.gloo_device(interface=interface)
    return c10d.gloo_device(address=address)


def _interfaces_of_nccl() -> list[str]:
    """Those that NCCL_SOCKET_IFNAME asks for: by prefix, or after "=" by name. "^" excludes."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    wanted = [] if setting.startswith("^") else filter(None, setting.removeprefix("=").split(","))
    matches = str.__eq__ if setting.startswith("=") else str.startswith
    return [name for each in wanted for _, name in socket.if_nameindex() if matches(name, each)]


def _address_towards(host: str) -> str:
    """Connecting a datagram socket sends nothing: it only looks up the route."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return ""
