"""What optimizers on sharded parameters need of torch's internals."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils

# A group's settings, and its weights, gradients, moments and step counts.
AdamGroup = tuple[dict[str, Any], list[list[Tensor]]]

grad_of: Callable[[Tensor], Any] = Tensor.grad.__get__  # type: ignore[union-attr]
# Where DTensor runs an operation on a shard: it is not recorded, and changes no version.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

IS_SHARDED = "_fsdp_impl_is_sharded"  # on an optimizer that `patches.py` is meant for

# Optimizers and clipping choose their batched kernels by a tensor's exact type, from these lists.
BATCHED_CLASSES = _foreach_supported_types, _foreach_utils._foreach_supported_types

_COLUMNS = "_fsdp_impl_columns"
# Only speed depends on this method. Where torch lacks it, Adam steps as other optimizers do.
_ADAM_COLLECTS: Any = inspect.unwrap(getattr(torch.optim.Adam, "_init_group", None))  # type: ignore[arg-type]
_ADAM_LISTS = "params_with_grad grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps"
_ADAM_IS_KNOWN = _ADAM_COLLECTS is not None and (
    [*inspect.signature(_ADAM_COLLECTS).parameters][2:] == _ADAM_LISTS.split()
)


def is_hook_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def step_methods(cls: type, body: Callable[..., Any]) -> tuple[Any, Any]:
    """All the code of a class that one of torch's steps runs."""
    return body, getattr(cls, "_init_group", None)


def has_own_collector(optimizer: Optimizer) -> bool:
    return "_init_group" in vars(optimizer)


def _collector_of(cls: type) -> Any:
    """The compiler wraps it in every class, when it first compiles anything."""
    return inspect.unwrap(getattr(cls, "_init_group", print))


def adam_state_names(optimizer: Optimizer, group: dict[str, Any]) -> tuple[str, ...] | None:
    """The moments that Adam's and AdamW's step collects for a group. None for any other step."""
    if _collector_of(type(optimizer)) is not _ADAM_COLLECTS or not _ADAM_IS_KNOWN:
        return None
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def give_adam_lists(adam: Any, groups: list[AdamGroup]) -> None:
    """Replace its groups, and spare its step the loop that collects their tensors."""
    adam.param_groups = [{**settings, _COLUMNS: columns} for settings, columns in groups]

    def collect(group: dict[str, Any], *targets: list[Tensor]) -> bool:
        *columns, steps = group[_COLUMNS]
        for target, column in (*zip(targets, columns, strict=False), (targets[-1], steps)):
            target += column
        return any(map(Tensor.is_complex, columns[0]))

    adam._init_group = collect


class _Plain(Tensor):
    """A sharded parameter inside `as_plain`. An object can only take a class with its slots."""

    __slots__ = DTensor.__slots__
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


PLAIN_CLASSES = frozenset({Tensor, nn.Parameter, _Plain})


@contextmanager
def as_plain(param: Tensor, values: Tensor) -> Iterator[None]:
    """Have the object `param` be the plain tensor `values`, which must not be used meanwhile.

    A stand-in would not do: an optimizer may know a parameter by its identity, from anywhere.
    """
    cls, slots = type(param), DTensor.__slots__ if isinstance(param, DTensor) else ()
    inner = {name: getattr(param, name) for name in slots}
    torch._C._swap_tensor_impl(param, values.requires_grad_(param.requires_grad))
    try:
        param.__class__ = _Plain if slots else nn.Parameter
        for name in slots:
            delattr(param, name)
        yield
    finally:
        param.__class__ = cls
        for name, value in inner.items():
            setattr(param, name, value)
        torch._C._swap_tensor_impl(param, values)


@contextmanager
def batching_plain() -> Iterator[None]:
    """Let parameters inside `as_plain` have the batched kernels."""
    for each in BATCHED_CLASSES:
        each.append(_Plain)
    try:
        yield
    finally:
        for each in BATCHED_CLASSES:
            each.remove(_Plain)


def is_in_torchs_state_dict() -> bool:
    """Whether `get_state_dict` or one of its kin is calling, which every rank does."""
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return "torch.distributed.checkpoint.state_dict" in callers


def take_apart(wrapper: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The inner tensors of a wrapper subclass, and what `put_together` needs besides."""
    names, context = wrapper.__tensor_flatten__()
    outline = (type(wrapper), context, wrapper.shape, wrapper.stride(), wrapper.dtype)
    return {name: getattr(wrapper, name) for name in names}, outline


def put_together(inner: dict[str, Any], outline: tuple[Any, ...]) -> Tensor:
    cls, context, shape, stride, _ = outline
    return cls.__tensor_unflatten__(inner, context, shape, stride)
