"""What the engine needs of torch.distributed's internals."""

import re
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, _ProcessGroupWrapper
from torch.distributed.device_mesh import DeviceMesh

# A call into torch's C++ that runs no Python, and returns a work handle or None.
Call = Callable[[], Any]

_LOST_CONTACT = re.compile(r"gloo/transport|ncclRemoteError|remote process|[Tt]imed? ?out")


def lost_contact(error: BaseException) -> bool:
    """Whether a backend's error is about a peer. Gloo and NCCL say so in words alone."""
    typed = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return typed or (isinstance(error, RuntimeError) and bool(_LOST_CONTACT.search(str(error))))


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    try:
        return _backend(group, device).options._timeout
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout


def _backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Without the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL puts round it."""
    backend = group._get_backend(device)
    return backend.wrapped_pg if isinstance(backend, _ProcessGroupWrapper) else backend


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def ranks_of(mesh: DeviceMesh) -> list[int]:
    """Its global ranks, row by row."""
    return list(_ranks_at(mesh, (None,) * mesh.ndim))


def ranks_along(mesh: DeviceMesh, axes: Collection[int]) -> tuple[int, ...]:
    """In rising order, the global ranks whose coordinates differ from this one's only on `axes`."""
    if (own := mesh.get_coordinate()) is None:
        return ()
    place = tuple(None if axis in axes else at for axis, at in enumerate(own))
    return tuple(sorted(_ranks_at(mesh, place)))


def _ranks_at(mesh: DeviceMesh, place: tuple[int | None, ...]) -> list[int]:
    """None stands for a whole axis. A mesh makes a tensor of its ranks each time it is asked."""
    if place not in (known := _known_ranks.setdefault(mesh, {})):
        index = tuple(slice(None) if at is None else at for at in place)
        with torch._C._DisableTorchDispatch():  # no mode is to see it
            known[place] = mesh.mesh[index].flatten().tolist()
    return known[place]


_known_ranks: WeakKeyDictionary[DeviceMesh, dict[object, list[int]]] = WeakKeyDictionary()


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """Under `FakeTensorMode` no backend carries anything."""
    if is_faking():
        return "fake"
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


def group_of_members(ranks: Sequence[int], name: str, backend: str, timeout: timedelta) -> Any:
    """A process group that its members make alone, and that numbers them in the order given.

    `new_group` will not do. Where the world is bound to a device, it splits the world's NCCL
    communicator, which takes every rank. And it derives the name from how many groups a rank has.
    """
    registry, world, place = dist.distributed_c10d, dist.group.WORLD, ranks.index(dist.get_rank())
    assert world is not None
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = registry._new_process_group_helper(
            len(ranks),
            place,
            list(ranks),
            dist.Backend(backend),
            default_store(),
            registry.GroupName(name),
            timeout=timeout,
        )
    finally:
        world.bound_device_id = bound
    registry._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(ranks)}
    return group


def group_empty(
    group: dist.ProcessGroup, numel: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """From the backend's own allocator, if it has one."""
    backend = _backend(group, device)
    if numel and backend.supports_tensor_alloc(device):
        return backend.allocate_tensor(numel, dtype=dtype, device=device)
    return torch.empty(numel, dtype=dtype, device=device)


def start_symmetric_memory(group: dist.ProcessGroup, device: torch.device, backend: Any) -> bool:
    """Whether the group can have any. All of its ranks call this."""
    if backend_name(group, device) != "nccl":
        return False
    _symmetric_memory().set_backend(backend)
    dist.barrier(group)  # a rendezvous needs the communicator, which NCCL makes at first use
    return True


def symmetric_empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.cuda.use_mem_pool(_symmetric_memory().get_mem_pool(device)):
        return torch.empty(numel, dtype=dtype, device=device)


def rendezvous(symmetric: Any, group: dist.ProcessGroup) -> None:
    """Register a tensor of `symmetric_empty` with the group. Memory that is known costs nothing."""
    _symmetric_memory().rendezvous(symmetric, group=group.group_name)


def _symmetric_memory() -> Any:
    return import_module("torch.distributed._symmetric_memory")


# Torch's coalescing manager is not used: an exception inside it leaves the group collecting calls
# that it never sends.

all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

if hasattr(dist.ProcessGroup, "all_gather_single"):
    _ALL_GATHER = "all_gather_single", "all_gather_single_coalesced"
    _REDUCE_SCATTER = "reduce_scatter_single", "reduce_scatter_single_coalesced"
else:
    _ALL_GATHER = "_allgather_base", "allgather_into_tensor_coalesced"
    _REDUCE_SCATTER = "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"


def can_coalesce(group: dist.ProcessGroup, device: torch.device) -> bool:
    """The debug wrapper of torch 2.11 lacks the calls that take several tensors."""
    return not isinstance(group._get_backend(device), _ProcessGroupWrapper)


def all_gather(group: dist.ProcessGroup, pairs: Sequence[Any], *, is_async: bool) -> Call:
    """One call on (output, input) pairs."""
    return _on_pairs(group, _ALL_GATHER, pairs, _options(AllgatherOptions, is_async))


def reduce_scatter(group: dist.ProcessGroup, pairs: Sequence[Any], *, is_async: bool) -> Call:
    return _on_pairs(group, _REDUCE_SCATTER, pairs, _options(dist.ReduceScatterOptions, is_async))


def all_reduce(group: dist.ProcessGroup, singles: Sequence[Any], *, is_async: bool) -> Call:
    tensors = [tensor for (tensor,) in singles]
    if len(tensors) == 1:
        return partial(group.allreduce, tensors, _options(dist.AllreduceOptions, is_async))
    options = _options(dist.AllreduceCoalescedOptions, is_async)
    return partial(group.allreduce_coalesced, tensors, options)


def all_to_all(
    output_sizes: list[int], input_sizes: list[int], group: Any, pairs: Any, *, is_async: bool
) -> Call:
    [pair], options = pairs, _options(dist.AllToAllOptions, is_async)
    return partial(group.alltoall_base, *pair, output_sizes, input_sizes, options)


def _options(kind: Any, is_async: bool) -> Any:
    (options := kind()).asyncOp = is_async
    return options


def _on_pairs(group: Any, methods: tuple[str, str], pairs: Sequence[Any], options: Any) -> Call:
    if len(pairs) == 1:
        return partial(getattr(group, methods[0]), *pairs[0], options)
    return partial(getattr(group, methods[1]), *map(list, zip(*pairs, strict=True)), options)


def batch_brackets(group: dist.ProcessGroup, device: torch.device) -> tuple[Call, Call] | None:
    """What opens and what closes a batch of sends and receives, if the backend has batches."""
    if type(group) is dist.ProcessGroup and group._get_backend(device).supports_coalescing:
        return partial(group._start_coalescing, device), partial(group._end_coalescing, device)
    return None
