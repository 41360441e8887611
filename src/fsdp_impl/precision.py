"""Mixed-precision policies."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MixedPrecision:
    """The precision of a unit's computation. Shards and optimizer state keep their stored dtype.

    Attributes:
        param_dtype: What floating-point weights are gathered and computed in.
        reduce_dtype: What gradients are added in. The default is `param_dtype`.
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
