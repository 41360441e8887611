"""What optimizers on sharded parameters need of torch's internals."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

grad_of: Callable[[Tensor], Any] = Tensor.grad.__get__  # type: ignore[union-attr]
# Where DTensor runs an operation on a shard: it is not recorded, and changes no version.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

_HOOKED = Optimizer.profile_hook_step(print).__code__
_BODY = "_fsdp_impl_body"


def is_hook_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def wrap_step(cls: type, around: Callable[..., Any]) -> Callable[..., Any] | None:
    """From now on, `around(body, compiling, optimizer, ...)` runs between the step hooks of `cls`.

    It is put inside torch's wrapper, of which schedulers and accelerate keep copies. So a pre-hook
    may do this for the step that it precedes. Returns the body, or None if `cls` has no hooks.
    """
    hooked = inspect.unwrap(cls.step, stop=_runs_hooks)  # type: ignore[attr-defined]
    if not _runs_hooks(hooked):
        return None
    cell = hooked.__closure__[_HOOKED.co_freevars.index("func")]
    if _BODY not in vars(hooked) or vars(hooked)[_BODY][0] is not cell:
        body = cell.cell_contents

        @functools.wraps(body)
        def step(*args: Any, **kwargs: Any) -> Any:
            return around(body, torch.compiler.is_compiling(), *args, **kwargs)

        cell.cell_contents, vars(hooked)[_BODY] = step, (cell, body)
    return vars(hooked)[_BODY][1]


def _runs_hooks(function: Any) -> bool:
    return getattr(function, "__code__", None) is _HOOKED


def step_methods(cls: type, body: Callable[..., Any]) -> tuple[Any, Any]:
    """All the code of a class that one of torch's steps runs."""
    return inspect.unwrap(body), getattr(cls, "_init_group", None)


def take_apart(wrapper: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The inner tensors of a wrapper subclass, and what `put_together` needs besides."""
    names, context = wrapper.__tensor_flatten__()
    outline = (type(wrapper), context, wrapper.shape, wrapper.stride(), wrapper.dtype)
    return {name: getattr(wrapper, name) for name in names}, outline


def put_together(inner: dict[str, Any], outline: tuple[Any, ...]) -> Tensor:
    cls, context, shape, stride, _ = outline
    return cls.__tensor_unflatten__(inner, context, shape, stride)
