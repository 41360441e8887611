"""Reading and writing this rank's shard of a tensor."""

from typing import Any

import torch
from torch import Tensor

from fsdp_impl import quantised
from fsdp_impl._torch.checkpoint import local_tensor


def plain_copy(tensor: Tensor, device: Any = "cpu") -> Tensor:
    """A contiguous copy of this rank's part, without any tensor subclass around it."""
    local = quantised.dequantised(local_tensor(tensor))
    if local.layout != torch.strided or local.is_quantized:
        return local.to(device, copy=True)
    copy = torch.empty(local.shape, dtype=local.dtype, device=device)
    copy.copy_(local)
    return copy


def compact(tensor: Tensor) -> Tensor:
    """As `plain_copy`, but a part that is all of its host memory, in order, is not copied."""
    local = local_tensor(tensor)
    is_plain = type(local) is Tensor and local.is_cpu and not (local.is_conj() or local.is_neg())
    if is_plain and local.is_contiguous() and local.untyped_storage().nbytes() == local.nbytes:
        return local
    return plain_copy(local)


def fill(tensor: Tensor, part: Tensor) -> None:
    """Write this rank's part of `tensor`."""
    if part.numel() or quantised.is_wrapped(part):  # it has parts that are not cut
        local_tensor(tensor).copy_(part)
