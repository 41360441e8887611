"""Mixed-precision policies, and casting the values that cross a unit's border."""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import fsdp2
from fsdp_impl.errors import FSDPError
from fsdp_impl.nested import Copied, replace_tensors


@dataclass(frozen=True)
class MixedPrecision:
    """The precision of a unit's computation. Shards and optimizer state keep their stored dtype.

    Attributes:
        param_dtype: What floating-point weights are gathered and computed in.
        reduce_dtype: The least precision that gradients are added in; by default `param_dtype`.
        buffer_dtype: What the unit's floating-point buffers are converted to.
        output_dtype: What the unit's floating-point outputs are cast to.
        cast_forward_inputs: Cast floating-point inputs to `param_dtype` at this unit.
        cast_root_forward_inputs: The same, but only where this unit is the root.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = False
    cast_root_forward_inputs: bool = True

    def __post_init__(self) -> None:
        for name in ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype"):
            dtype = getattr(self, name)
            if dtype is not None and not (
                isinstance(dtype, torch.dtype) and dtype.is_floating_point
            ):
                raise FSDPError(
                    f"{name} must be a floating-point dtype such as torch.bfloat16, or None, "
                    f"not {dtype!r}."
                )


@dataclass(frozen=True)
class TorchPrecision(MixedPrecision):
    """One that was given as torch's policy, and means what that does in the installed torch."""

    policy: MixedPrecisionPolicy = field(default_factory=MixedPrecisionPolicy, repr=False)


def resolve(policy: MixedPrecision | MixedPrecisionPolicy | None) -> MixedPrecision:
    """Either kind of policy as a `MixedPrecision` with the same meaning."""
    if policy is None:
        return MixedPrecision()
    if isinstance(policy, MixedPrecision):
        return policy
    if not isinstance(policy, MixedPrecisionPolicy):
        raise FSDPError(
            "mp_policy must be fsdp_impl.MixedPrecision or MixedPrecisionPolicy, not "
            f"{type(policy).__module__}.{type(policy).__name__}."
        )
    known = {"param_dtype_override_fn", *(each.name for each in fields(MixedPrecision))}
    for each in fields(policy):
        if each.name not in known and getattr(policy, each.name) != each.default:
            raise FSDPError(
                f"MixedPrecisionPolicy.{each.name} is not supported. Make the modules that need "
                "another precision units of their own, each with its mp_policy."
            )
    return TorchPrecision(
        param_dtype=policy.param_dtype,
        reduce_dtype=policy.reduce_dtype,
        output_dtype=policy.output_dtype,
        cast_forward_inputs=policy.cast_forward_inputs,
        cast_root_forward_inputs=False,
        policy=policy,
    )


def torch_policy(precision: MixedPrecision) -> MixedPrecisionPolicy:
    """The inverse of `resolve`, as far as torch's class can say it."""
    if isinstance(precision, TorchPrecision):
        return precision.policy
    dtypes = precision.param_dtype, precision.reduce_dtype, precision.output_dtype
    return MixedPrecisionPolicy(*dtypes, precision.cast_forward_inputs)


def reduce_dtype(precision: MixedPrecision, param: torch.Tensor) -> torch.dtype | None:
    """What the gradients of `param` are added in. None stands for their own dtype."""
    as_stored = isinstance(precision, TorchPrecision) and fsdp2.REDUCES_IN_STORED_DTYPE
    chosen = param.grad_dtype if has_own_grad_dtype(param) else None
    return precision.reduce_dtype or chosen or (param.dtype if as_stored else None)


def has_own_grad_dtype(param: torch.Tensor) -> bool:
    return param.is_leaf and param.grad_dtype != param.dtype


def keeps_dtype(precision: MixedPrecision, name: str, param: torch.Tensor) -> bool:
    """Whether the policy excepts `param` from its `param_dtype`."""
    override = getattr(torch_policy(precision), "param_dtype_override_fn", None)
    dtype = override(param) if override else None
    if dtype not in (None, param.dtype, precision.param_dtype):
        raise FSDPError(
            f"param_dtype_override_fn returned {dtype!r} for {name}, but must return its own "
            f"{param.dtype}, the policy's param_dtype or None."
        )
    return dtype == param.dtype


def cast_floats(value: Any, dtype: torch.dtype, copied: list[Copied] | None = None) -> Any:
    return replace_tensors(
        value, lambda t: t.is_floating_point() and t.dtype != dtype, lambda t: t.to(dtype), copied
    )


@cache
def narrowest_exact(gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
    """What a gradient travels as if its receiver adds it. Widening on arrival loses nothing."""
    return gradient if torch.promote_types(gradient, reduce) == reduce else reduce


def may_be_cast(module: torch.nn.Module, dtype: torch.dtype | None) -> bool:
    """Whether its weights may. A normalisation's kernel wants them as its running statistics."""
    if not internals.keeps_running_statistics(module):
        return True
    return getattr(getattr(module, "running_mean", None), "dtype", False) == dtype
