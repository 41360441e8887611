"""What the engine needs of torch.distributed's internals."""

import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

# A call into torch's C++ that runs no Python, and returns a work handle or None.
Call = Callable[[], Any]

_LOST_CONTACT = re.compile(r"gloo/transport|ncclRemoteError|remote process|[Tt]imed? ?out")


def lost_contact(error: BaseException) -> bool:
    """Whether a backend's error is about a peer. Gloo and NCCL say so in words alone."""
    typed = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return typed or (isinstance(error, RuntimeError) and bool(_LOST_CONTACT.search(str(error))))


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    try:
        return group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    config = dist.get_backend_config(group)
    backends = dict(entry.split(":") for entry in config.split(",") if ":" in entry)
    return backends.get(device.type, str(dist.get_backend(group)))


def carries_data(group: dist.ProcessGroup, device: torch.device | str) -> bool:
    """False for the group that torch offers for dry runs, whose other ranks do not exist."""
    return backend_name(group, torch.device(device)) != "fake"


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def gloo_device(*, interface: str = "", address: str = "") -> Any:
    """With neither, it listens where the host's name leads. It connects to a peer at first use."""
    if not (interface or address):
        return dist.ProcessGroupGloo.create_default_device(lazy_init=True)
    return dist.ProcessGroupGloo.create_device(address, interface, lazy_init=True)


def gloo_group(store: dist.Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    """Unlike with `new_group`, only its members take part, and c10d never destroys it."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


# Torch's coalescing manager is not used: an exception inside it leaves the group collecting calls
# that it never sends.

all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

if hasattr(dist.ProcessGroup, "all_gather_single"):
    _ALL_GATHER = "all_gather_single", "all_gather_single_coalesced"
    _REDUCE_SCATTER = "reduce_scatter_single", "reduce_scatter_single_coalesced"
else:
    _ALL_GATHER = "_allgather_base", "allgather_into_tensor_coalesced"
    _REDUCE_SCATTER = "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"


def all_gather(group: dist.ProcessGroup, pairs: Sequence[tuple[Tensor, Tensor]]) -> Call:
    """One operation on (output, input) pairs."""
    return _on_pairs(group, _ALL_GATHER, pairs, AllgatherOptions())


def reduce_scatter(group: dist.ProcessGroup, pairs: Sequence[tuple[Tensor, Tensor]]) -> Call:
    return _on_pairs(group, _REDUCE_SCATTER, pairs, dist.ReduceScatterOptions())


def all_reduce(group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> Call:
    if len(tensors) == 1:
        return partial(group.allreduce, list(tensors), dist.AllreduceOptions())
    return partial(group.allreduce_coalesced, list(tensors), dist.AllreduceCoalescedOptions())


def _on_pairs(group: Any, methods: tuple[str, str], pairs: Sequence[Any], options: Any) -> Call:
    if len(pairs) == 1:
        return partial(getattr(group, methods[0]), *pairs[0], options)
    return partial(getattr(group, methods[1]), *map(list, zip(*pairs, strict=True)), options)


def batch_brackets(group: dist.ProcessGroup, device: torch.device) -> tuple[Call, Call] | None:
    """What opens and what closes a batch of sends and receives, if the backend has batches."""
    if type(group) is dist.ProcessGroup and group._get_backend(device).supports_coalescing:
        return partial(group._start_coalescing, device), partial(group._end_coalescing, device)
    return None


def before_every_collective(hook: Callable[[], None]) -> Callable[[], None]:
    """Have every process group's operations call `hook` first, until the result is called.

    All of them pass through the dispatcher, also those that C++ issues for DTensor or DDP.
    """
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        hook()
        return operator.redispatch(keys & below, *args)

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            library.impl(name, partial(kernel, operator), key.name, with_keyset=True)
    return library._destroy
