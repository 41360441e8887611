"""What the harness's ranks and engines need of torch's private and version-dependent names."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel

from fsdp_impl._torch.distributed import all_gather_flat

__all__ = ["BatchNorm", "adapt_to_shared_card", "ddp_with_local_buffers", "stand_in"]

_kernels: list[torch.library.Library] = []  # they last as long as the object does


def stand_in(module: nn.Module, name: str, tensor: Tensor) -> Callable[[], None]:
    """Have `module` read `tensor` for its parameter `name`, until the result is called."""
    table: dict[str, Any] = module._parameters
    parameter, table[name] = table[name], tensor
    return lambda: table.update({name: parameter})


def ddp_with_local_buffers(module: nn.Module, **options: Any) -> DistributedDataParallel:
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
    return DistributedDataParallel(module, **options)


def adapt_to_shared_card(timeout: timedelta, dispatch_key: str = "CUDA") -> None:
    """For the harness's own ranks, when they have gloo for CUDA tensors.

    A mesh then makes groups of its own, with the default timeout. And the all-gather behind
    `full_tensor` takes gloo's coalesced form, which crashes on device memory.
    """

    def gather(piece: Tensor, size: int, group: Any) -> Tensor:
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        rows = torch.atleast_1d(piece)
        whole = rows.new_empty((size * len(rows), *rows.shape[1:]))
        if rows.numel():
            all_gather_flat(whole.view(-1), rows.contiguous().view(-1), group=group)
        return whole

    dist.distributed_c10d.default_pg_timeout = timeout
    _kernels.append(torch.library.Library("_c10d_functional", "IMPL"))
    _kernels[-1].impl("all_gather_into_tensor", gather, dispatch_key)
