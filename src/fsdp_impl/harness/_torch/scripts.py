"""What `check --script` needs of torch's private and version-dependent names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """A module's own buffers that no state dict holds."""
    own = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: buffer for name, buffer in own if name in module._non_persistent_buffers_set}


def plain_local(tensor: Tensor) -> Tensor | None:
    """This rank's values, with a version counter of their own. None if a subclass encodes them."""
    local: Any = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if hasattr(local, "wait"):  # the result of a functional collective
        local = local.wait()
    if hasattr(local, "__tensor_flatten__"):
        inner = [getattr(local, name) for name in local.__tensor_flatten__()[0]]
        return plain_local(inner[0]) if [each.shape for each in inner] == [local.shape] else None
    with torch._C.DisableTorchFunctionSubclass():
        return local.data


@contextmanager
def without_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Autograd holds the tables of hooks themselves, so they are emptied in place."""
    tables = (t for p in parameters for t in (p._backward_hooks, p._post_accumulate_grad_hooks))
    kept = [(table, dict(table)) for table in tables if table]
    for table, _ in kept:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in kept:
            table.update(hooks)


@contextmanager
def replacing_draws(draw: Callable[[DTensor, Callable[[Tensor], Any]], None]) -> Iterator[None]:
    """A DTensor is filled at random by `draw(tensor, fill)`, where `fill` draws a plain tensor."""
    aten, handlers = torch.ops.aten, DTensor._op_dispatcher._custom_op_handlers
    truncated = nn.init._no_grad_trunc_normal_
    like = {aten.rand_like.default: aten.uniform_, aten.randn_like.default: aten.normal_}

    def handle(op_call: Any, args: Any, kwargs: Any) -> Any:
        op, (tensor, *rest) = op_call, args
        if op in like:
            op, tensor, kwargs = like[op], torch.empty_like(tensor, **kwargs), {}
        draw(tensor, lambda whole: op(whole, *rest, **kwargs))
        return tensor

    def truncated_whole(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """It draws again while any value is out of bounds, which a shard alone cannot tell."""
        if isinstance(tensor, DTensor):
            return handle(truncated, (tensor, *args), kwargs)
        return truncated(tensor, *args, **kwargs)

    ops = [aten.normal_.default, aten.uniform_.default, *like]
    handlers.update(dict.fromkeys(ops, handle))
    nn.init._no_grad_trunc_normal_ = truncated_whole
    try:
        yield
    finally:
        nn.init._no_grad_trunc_normal_ = truncated
        for op in ops:
            del handlers[op]


def mark_as_sharded(module: nn.Module, sharded: bool) -> None:
    """With this mark, transformers has every rank generate until the last one is done."""
    if hasattr(type(module), "generate"):
        vars(module)["_is_fsdp_managed_module"] = sharded


def wrap_clipping(wrapper: Wrapper) -> None:
    """Wrap the function that scales gradients, for `clip_grad_norm_` and for its own callers."""
    wrapped = wrapper(clip_grad._clip_grads_with_norm_)
    clip_grad._clip_grads_with_norm_ = nn.utils.clip_grads_with_norm_ = wrapped


def wrap_total_norm(wrapper: Wrapper) -> None:
    """The same for the function that takes their norm."""
    clip_grad._get_total_norm = nn.utils.get_total_norm = wrapper(clip_grad._get_total_norm)


def before_torch_saves(tell: Callable[[str], None]) -> None:
    """`torch.save` opens its file from C++, where no audit hook sees it."""
    writer: Any = torch.serialization._open_zipfile_writer_file
    start = writer.__init__

    def tell_and_start(self: Any, name: str) -> None:
        tell(name)
        start(self, name)

    writer.__init__ = tell_and_start
