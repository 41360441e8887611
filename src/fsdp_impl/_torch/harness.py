"""What the harness needs of torch's private and version-dependent names."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel

__all__ = ["BatchNorm", "ddp_with_local_buffers", "stand_in"]


def stand_in(module: nn.Module, name: str, tensor: Tensor) -> Callable[[], None]:
    """Have `module` read `tensor` for its parameter `name`, until the result is called."""
    table: dict[str, Any] = module._parameters
    parameter, table[name] = table[name], tensor
    return lambda: table.update({name: parameter})


def ddp_with_local_buffers(module: nn.Module, **options: Any) -> DistributedDataParallel:
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options["forward_sync_buffers" if renamed else "broadcast_buffers"] = False
    return DistributedDataParallel(module, **options)
