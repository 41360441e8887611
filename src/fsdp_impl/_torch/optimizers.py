"""What optimizers on sharded parameters need of torch's internals."""

import functools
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

IS_SHARDED = "_fsdp_impl_is_sharded"  # on an optimizer that the wrappers below are meant for

_HOOKED = Optimizer.profile_hook_step(print).__code__
_BODY, _COLUMNS = "_fsdp_impl_body", "_fsdp_impl_columns"
# Only speed depends on this method. Where torch lacks it, Adam steps as other optimizers do.
_ADAM_COLLECTS: Any = inspect.unwrap(getattr(torch.optim.Adam, "_init_group", None))  # type: ignore[arg-type]
_ADAM_LISTS = "params_with_grad grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps"
_ADAM_IS_KNOWN = _ADAM_COLLECTS is not None and (
    [*inspect.signature(_ADAM_COLLECTS).parameters][2:] == _ADAM_LISTS.split()
)


def is_hook_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def wrap_step(cls: type, around: Callable[..., Any]) -> Callable[..., Any] | None:
    """From now on, `around(body, compiling, optimizer, ...)` runs between the step hooks of `cls`.

    That holds for an optimizer with the attribute `IS_SHARDED`. It is put inside torch's wrapper,
    of which schedulers and accelerate keep copies. So a pre-hook may do this for the step that it
    precedes. Returns the body, or None if `cls` has no hooks.
    """
    hooked = inspect.unwrap(cls.step, stop=_runs_hooks)  # type: ignore[attr-defined]
    if not _runs_hooks(hooked):
        return None
    cell = hooked.__closure__[_HOOKED.co_freevars.index("func")]
    if _BODY not in vars(hooked) or vars(hooked)[_BODY][0] is not cell:
        body = cell.cell_contents

        @functools.wraps(body)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if IS_SHARDED not in self.__dict__:
                return body(self, *args, **kwargs)
            return around(body, torch.compiler.is_compiling(), self, *args, **kwargs)

        cell.cell_contents, vars(hooked)[_BODY] = step, (cell, body)
    return vars(hooked)[_BODY][1]


def _runs_hooks(function: Any) -> bool:
    return getattr(function, "__code__", None) is _HOOKED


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


def around_zero_grad(around: Callable[..., None]) -> None:
    """From now on, `zero_grad` is `around(original, optimizer, set_to_none)` if `IS_SHARDED`."""
    original = Optimizer.zero_grad

    @functools.wraps(original)
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if IS_SHARDED in self.__dict__:
            around(original, self, set_to_none)
        else:
            original(self, set_to_none)

    Optimizer.zero_grad = zero_grad  # type: ignore[method-assign]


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
    """Optimizers and clipping choose their batched kernels by a tensor's exact type."""
    lists = _foreach_supported_types, _foreach_utils._foreach_supported_types
    for each in lists:
        each.append(_Plain)
    try:
        yield
    finally:
        for each in lists:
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
