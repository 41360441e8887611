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
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_impl._torch.distributed import all_gather_flat
from fsdp_impl._torch.engine import has_storage, storage_key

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
    "all_to_all_single": ("all-to-all", 1),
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
    if isinstance(query, DTensor) and attn_mask is None:  # see `RingOnTheCPU`
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(query, key, value, 0.0, is_causal)[0]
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


class RingOnTheCPU(TorchDispatchMode):
    """Lets torch's context parallelism be recorded.

    That takes over only CUDA's attention, and sends by operators that no process group sees.
    """

    def __init__(self, group: dist.ProcessGroup, on_message: Callable[[list[Tensor]], None]):
        super().__init__()
        self._group, self._on_message = group, on_message
        self._works: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs or {})  # DTensor is working out a placement
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented
        aten, name = torch.ops.aten, func.overloadpacket.__name__
        if name == "_scaled_dot_product_flash_attention":
            kept = aten._scaled_dot_product_flash_attention_for_cpu(*args[:5])
            lengths, seed = (args[0].size(2), args[1].size(2)), torch.zeros(2, dtype=torch.int64)
            return *kept, None, None, *lengths, seed, seed[0], args[0].new_empty(0)
        if name == "_scaled_dot_product_flash_attention_backward":
            return aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *args[:6], *args[10:12]
            )
        if func.namespace == "_c10d_functional":
            if name in ("all_gather_into_tensor", "all_to_all_single"):
                return self._send(args[0], to_all=name == "all_gather_into_tensor")
            if name == "_wrap_tensor_autograd":
                return AsyncCollectiveTensor(args[0])
            if name == "wait_tensor":
                if work := self._works.pop(storage_key(args[0]), None):
                    work.wait()
                return args[0]
        return func(*args, **kwargs or {})

    def _send(self, sent: Tensor, *, to_all: bool) -> Tensor:
        received = sent.new_empty(
            len(sent) * (self._group.size() if to_all else 1), *sent.shape[1:]
        )
        send: Any = all_gather_flat if to_all else dist.all_to_all_single
        self._works[storage_key(received)] = send(received, sent, group=self._group, async_op=True)
        self._on_message([sent, received])
        return received


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(tensor, p, train)[0] if train and p else tensor


def _rms_norm(tensor: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
    return F.layer_norm(tensor, shape, weight)  # which reads, writes and saves as much


def _stored(values: Any) -> list[Tensor]:
    return [v for v in _pytree.tree_leaves(values) if isinstance(v, Tensor) and has_storage(v)]
