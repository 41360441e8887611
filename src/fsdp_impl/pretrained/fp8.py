"""Telling weights that mean nothing without their scales, which are not read here."""

from collections.abc import Mapping
from typing import Any

import torch

from fsdp_impl.boxes import Box, Stored
from fsdp_impl.errors import FSDPError, some


def refuse_declared(config: Mapping[str, Any]) -> None:
    """Raise if a transformers config says that its weights are quantised."""
    if config.get("quantization_config"):
        raise FSDPError("they are quantised, and only from_pretrained can read those")


def refuse_unused_scales(tensors: Mapping[str, Stored], state: Mapping[str, Any]) -> None:
    """Raise if fp8 `tensors` come with others that look like scales, for which `state` lacks room.

    This comes before names are converted, since a rule for a weight may match its scale too.
    """
    owners = {name.rpartition(".")[0] for name, each in tensors.items() if _is_fp8(each.dtype)}
    ends = {name.rpartition(".")[2] for name in state}

    def is_unused_scale(name: str) -> bool:
        owner, _, end = name.rpartition(".")
        beside = owner in owners and not _is_fp8(tensors[name].dtype)
        used = name in state if f"{owner}.weight" in state else end in ends
        return not used and ("scale" in end or (beside and end not in ("weight", "bias")))

    if owners and (scales := list(filter(is_unused_scale, tensors))):
        raise _scaled(f"the model has no use for {some(scales, 3)}")


def refuse_full_range(stored: Mapping[str, Stored], state: Mapping[str, Any]) -> None:
    """Raise if fp8 weights were stretched over their dtype's range, by scales kept elsewhere."""
    # A module that keeps more than a weight and a bias may apply scales of its own.
    owners = (name.rpartition(".") for name in state)
    scaling = {owner for owner, _, end in owners if end not in ("weight", "bias")}
    widened = [
        (size, name)
        for name, each in stored.items()
        if _is_fp8(each.dtype) and not _is_fp8(state[name].dtype)
        if name.rpartition(".")[0] not in scaling
        if len(each.shape) > 1 and (size := Box.whole(each.shape).numel)
    ]
    if widened:
        _, name = min(widened)
        largest = torch.finfo(stored[name].dtype).max
        if stored[name].whole().to(torch.bfloat16).abs().max() == largest:
            raise _scaled(f"{name!r} reaches {largest:g}, the largest value of its dtype")


def _is_fp8(dtype: torch.dtype) -> bool:
    """Of weights: e8m0 holds only powers of two, and so only scales."""
    return dtype.is_floating_point and dtype.itemsize == 1 and dtype != torch.float8_e8m0fnu


def _scaled(sign: str) -> FSDPError:
    return FSDPError(
        f"they are quantised to fp8 and would be loaded without their scales: {sign}. Use the "
        "model's unquantised weights, or apply the scales and save them again"
    )
