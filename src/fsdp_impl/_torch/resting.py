"""What a parameter at rest needs of torch's internals."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch._functorch import eager_transforms, pyfunctorch
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.autograd.function import BackwardCFunction
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer, optimizer
from torch.utils import _foreach_utils, _pytree

from fsdp_impl._torch.engine import Spec, frame_outside_compiler

# (function, (), args): calls it as if no tensor subclass had a `__torch_function__`.
call_directly: Callable[..., Any] = torch._C._disabled_torch_function_impl
replicates_implicitly: Callable[[], bool] = torch._C._get_dtensor_allow_implicit_replication
with_subclass_functions: Callable[[], AbstractContextManager[Any]] = torch._C._EnableTorchFunction
flatten_call, unflatten_call = _pytree.tree_flatten, _pytree.tree_unflatten
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"
FOREACH = "_foreach_"
BATCHED_PREFIXES = (FOREACH, "_fused_", "_amp_")


def set_local(tensor: Tensor, local: Tensor, spec: Spec | None = None) -> None:
    dtensor = cast(DTensor, tensor)
    dtensor._local_tensor, dtensor._spec = local, spec or dtensor._spec


def reconnect_hooks(param: Tensor) -> None:
    """After `swap_tensors`: autograd learns of an object's hooks only when they are assigned."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)


def in_custom_forward() -> bool:
    """Inside an autograd Function's forward, which unlike `no_grad` turns off forward mode too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def lacks_sharding_rule(error: Exception) -> bool:
    """Whether DTensor gave up before it computed anything, and so on every rank."""
    if isinstance(error, ValueError):  # 2.11 cannot gather tensor parallelism's cut alone
        return "shard_order" in str(error)
    return isinstance(error, NotImplementedError) or error.__cause__ is not None


def declared_as_written(function: Any, args: Sequence[Any], kwargs: Any) -> list[Any]:
    """The arguments that an operator of `torch.ops` writes to, by any of its schemas."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        schemas = list(function._schemas.values())
    else:
        schemas = [function._schema] if isinstance(function, torch._ops.OpOverload) else []
    return [
        kwargs.get(each.name) if each.kwarg_only or at >= len(args) else args[at]
        for schema in schemas
        for at, each in enumerate(schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


def graph_break(operation: str) -> Exception:
    """Raised from an operation on the compiler's stand-ins, it has that run eagerly instead."""
    return UnsupportedOperatorException(operation)  # type: ignore[arg-type]


def filter_custom_gradients(change: Callable[[Any, Sequence[Any]], Sequence[Any]]) -> None:
    """From now on, what a custom Function's backward returns passes through `change`.

    A hook on its node would do, but nothing tells an input which node it is given to.
    """
    original = BackwardCFunction.apply

    @frame_outside_compiler
    def apply(node: Any, *args: Any, original: Any = original) -> Any:
        gradients = original(node, *args)
        return tuple(change(node, gradients if isinstance(gradients, tuple) else (gradients,)))

    BackwardCFunction.apply = apply  # type: ignore[method-assign]
    if boxed := getattr(BackwardCFunction, "apply_boxed", None):  # from torch 2.13
        BackwardCFunction.apply_boxed = functools.partialmethod(apply, original=boxed)  # type: ignore


def offer_truncated_normal(cls: Any) -> None:
    """Hand `nn.init.trunc_normal_` of a `cls` to its `__torch_function__` in one piece.

    It draws again while any value is out of bounds, which a shard alone cannot tell.
    """
    original = getattr(torch.nn.init, TRUNCATED_NORMAL)

    @functools.wraps(original)
    def offering(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, cls):
            return original(tensor, *args, **kwargs)
        with torch.no_grad():
            return cls.__torch_function__(original, (cls,), (tensor, *args), kwargs)

    setattr(torch.nn.init, TRUNCATED_NORMAL, offering)


def outside_transforms() -> AbstractContextManager[Any]:
    """Suspend `torch.func`'s transforms, under which a gather cannot run."""
    active = torch._C._are_functorch_transforms_active()
    return pyfunctorch.temporarily_clear_interpreter_stack() if active else nullcontext()


def offer_transform_inputs(cls: Any) -> None:
    """Have `torch.func.grad` and its kin take `tensor.for_transform()` for a tensor of `cls`."""
    original = eager_transforms._wrap_tensor_for_grad

    def wrap(tensor: Any, level: int) -> Any:
        return original(tensor.for_transform() if type(tensor) is cls else tensor, level)

    eager_transforms._wrap_tensor_for_grad = wrap  # type: ignore[assignment]


# Optimizers


def allow_foreach(cls: type) -> None:
    """Optimizers and clipping choose their batched kernels by a tensor's exact type."""
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(cls)


def before_optimizer_loads(hook: Callable[..., Any]) -> None:
    """From now on, `hook` is the last pre-hook of every optimizer's `load_state_dict`."""
    original = Optimizer.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: Optimizer, state_dict: Any) -> None:
        with self.register_load_state_dict_pre_hook(hook):
            original(self, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
