"""Mixed-precision policies, and casting the values that cross a unit's border."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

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
    known = {field.name for field in dataclasses.fields(MixedPrecision)}
    for field in dataclasses.fields(policy):
        if field.name not in known and getattr(policy, field.name) != field.default:
            raise FSDPError(
                f"MixedPrecisionPolicy.{field.name} is not supported. Make the modules that need "
                "another precision units of their own, each with its mp_policy."
            )
    return MixedPrecision(
        param_dtype=policy.param_dtype,
        reduce_dtype=policy.reduce_dtype,
        output_dtype=policy.output_dtype,
        cast_forward_inputs=policy.cast_forward_inputs,
        cast_root_forward_inputs=False,
    )


def cast_floats(value: Any, dtype: torch.dtype, copied: list[Copied] | None = None) -> Any:
    return replace_tensors(
        value, lambda t: t.is_floating_point() and t.dtype != dtype, lambda t: t.to(dtype), copied
    )
