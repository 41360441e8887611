"""Which of a model's tensors are cast when its weights leave in another dtype."""

from collections.abc import Mapping
from typing import Any

import torch

from fsdp_impl import quantised
from fsdp_impl.errors import FSDPError
from fsdp_impl.state import huggingface

DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def check_dtype(dtype: Any) -> None:
    if dtype is not None and dtype not in tuple(DTYPES.values()):
        names = ", ".join(map(str, DTYPES.values()))
        raise FSDPError(f"dtype must be one of {names} or None, not {dtype!r}")


def dtypes_for(
    stored: Mapping[str, torch.dtype], dtype: torch.dtype | None, model: Any
) -> dict[str, torch.dtype]:
    """The dtype of each tensor. Quantised ones keep theirs, as do those that `model` needs wide."""
    if dtype is None:
        return dict(stored)
    scales = set(filter(quantised.weight_of_scale, stored))
    packed = scales.union(map(quantised.weight_of_scale, scales))
    kept = packed | huggingface.kept_in_float32(model, stored, dtype)
    castable = tuple(DTYPES.values())
    return {n: dtype if old in castable and n not in kept else old for n, old in stored.items()}
