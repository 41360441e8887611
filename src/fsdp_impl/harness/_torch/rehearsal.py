"""What a run with no peers and no memory needs of torch's internals."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree

from fsdp_impl._torch.engine import has_storage

# A group's methods, under the names of every torch: the operation, and which argument is whole.
_COLLECTIVES = {
    "_allgather_base": ("all-gather", 0),
    "allgather_into_tensor_coalesced": ("all-gather", 0),
    "all_gather_single": ("all-gather", 0),
    "all_gather_single_coalesced": ("all-gather", 0),
    "_reduce_scatter_base": ("reduce-scatter", 1),
    "reduce_scatter_tensor_coalesced": ("reduce-scatter", 1),
    "reduce_scatter_single": ("reduce-scatter", 1),
    "reduce_scatter_single_coalesced": ("reduce-scatter", 1),
    "allreduce": ("all-reduce", 0),
    "allreduce_coalesced": ("all-reduce", 0),
    "alltoall_base": ("all-to-all", 1),
}
# The operation, its group, its whole tensors, all its tensors, and whether it is asynchronous.
Launch = Callable[[str, dist.ProcessGroup, list[Tensor], list[Tensor], bool], Any]


def join_fake_group(world: int) -> None:
    """Become rank 0 of `world` ranks that do not exist: every collective is done at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)


@contextmanager
def collectives_given_to(launch: Launch) -> Iterator[None]:
    """Have every process group call `launch` in place of its backend."""

    def method(group: Any, kind: str, whole: int, *args: Any) -> Any:
        is_async = getattr(args[-1], "asyncOp", True)
        return launch(kind, group, _stored(args[whole]), _stored(args), is_async)

    with ExitStack() as stack:
        for name, how in _COLLECTIVES.items():
            if hasattr(dist.ProcessGroup, name):
                stack.enter_context(
                    patch.object(dist.ProcessGroup, name, partialmethod(method, *how))
                )
        yield


@contextmanager
def fused_as_on_a_gpu() -> Iterator[None]:
    """Make the CPU choose one kernel where CUDA does, so that the same tensors are saved."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
    library.impl("dropout", _dropout, "AutogradCPU")
    library.impl("rms_norm", _rms_norm, "AutogradCPU")
    try:
        yield
    finally:
        library._destroy()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Fused attention stores nothing for its dropout."""
    if query.ndim != 4 or value.size(-1) > query.size(-1):
        unfused = torch.ops.aten.scaled_dot_product_attention.default.decompose
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype)
    missing = query.size(-1) - value.size(-1)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    padded = F.pad(value, (0, missing)) if missing else value
    mask = None if attn_mask is None else attn_mask.detach()
    output = fused(query, key, padded, 0.0, is_causal, attn_mask=mask)[0]
    return output[..., :-missing] if missing else output


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(tensor, p, train)[0] if train and p else tensor


def _rms_norm(tensor: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
    return F.layer_norm(tensor, shape, weight)  # which reads, writes and saves as much


def _stored(values: Any) -> list[Tensor]:
    return [v for v in _pytree.tree_leaves(values) if isinstance(v, Tensor) and has_storage(v)]
