"""What a parameter at rest needs of torch's internals."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.utils import _pytree

from fsdp_impl._torch.engine import Spec, has_plain_memory, leaves, make_spec

# (function, (), args): calls it as if no tensor subclass had a `__torch_function__`.
call_directly: Callable[..., Any] = torch._C._disabled_torch_function_impl
replicates_implicitly: Callable[[], bool] = torch._C._get_dtensor_allow_implicit_replication
with_subclass_functions: Callable[[], AbstractContextManager[Any]] = torch._C._EnableTorchFunction
flatten_call, unflatten_call = _pytree.tree_flatten, _pytree.tree_unflatten
REDUCES_AT_ONCE = torch.__version__ >= "2.16"  # DTensor, for norms and others that it left pending
PENDING = {Partial, _NormPartial}  # the placements of terms that one all-reduce joins
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"
SAME_KIND = "_has_compatible_shallow_copy_type"  # which `Module.to` asks of each parameter
FOREACH = "_foreach_"
BATCHED_PREFIXES = (FOREACH, "_fused_", "_amp_")


def set_local(tensor: Tensor, local: Tensor, spec: Spec | None = None) -> None:
    dtensor = cast(DTensor, tensor)
    dtensor._local_tensor, dtensor._spec = local, spec or dtensor._spec


def detached(tensor: DTensor) -> DTensor:
    """`detach()` without a dispatch. The two share their version, as they must."""
    with torch._C._DisableTorchDispatch():
        alias = Tensor._make_subclass(type(tensor), tensor)
    alias._local_tensor, alias._spec = tensor._local_tensor.detach(), tensor._spec
    return alias


def spec_of_norms(spec: Spec, order: float, norms: Tensor) -> Spec:
    """That of `norms`, which each rank has taken of its shards of tensors cut as `spec`."""
    pending = [place if place.is_replicate() else _NormPartial(order) for place in spec.placements]
    return make_spec(spec.mesh, pending, norms.shape, norms.dtype)


def is_watched() -> bool:
    """Whether a mode or a transform sees the operators that run, and so expects DTensor's."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()


def allows_shortcuts() -> bool:
    """Outside inference mode, the forward of a Function, and any mode that watches operators."""
    return torch._C._is_fwd_grad_enabled() and not torch._C._len_torch_dispatch_stack()


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Those that hold a tensor's data. Unlike `leaves`, it asks a subclass only if it must."""
    if has_plain_memory(tensor) or isinstance(tensor, FakeTensor | FunctionalTensor):
        return [tensor]
    inner = [each for each in vars(tensor).values() if isinstance(each, Tensor)]
    return [leaf for each in inner for leaf in inner_tensors(each)] or leaves(tensor)


def holder_of_values(tensor: Tensor) -> Tensor:
    """The tensor itself, or the one inside a subclass whose memory its views share."""
    return tensor if type(tensor) is Tensor else max(inner_tensors(tensor), key=Tensor.dim)


def is_fake(tensor: Tensor) -> bool:
    """Whether it has no values, because a compiler or `FakeTensorMode` has made it."""
    is_plain = type(tensor) is Tensor
    return not is_plain and isinstance(holder_of_values(tensor), FakeTensor | FunctionalTensor)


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
    if "got mixed torch.Tensor and DTensor" in str(error):  # the operator has made a plain tensor
        return True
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


@contextmanager
def with_subclass_dispatch() -> Iterator[None]:
    """`torch.tensor` turns it off while it reads a list, and a DTensor has no memory without it."""
    keys = torch._C.DispatchKey
    excluding: Any = torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.Python, False), excluding(keys.PythonTLSSnapshot, False):
        yield


def outside_transforms() -> AbstractContextManager[Any]:
    """Suspend `torch.func`'s transforms, under which a gather cannot run."""
    active = torch._C._are_functorch_transforms_active()
    return pyfunctorch.temporarily_clear_interpreter_stack() if active else nullcontext()
