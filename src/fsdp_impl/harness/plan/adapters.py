"""LoRA and QLoRA, for a model on the meta device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl.harness.errors import UsageError, brief

_BLOCK = 64  # values with one scale of a byte, as bitsandbytes' double quantisation has it


def add_adapters(model: nn.Module, rank: int, dtype: torch.dtype | None, *, packed: bool) -> None:
    """On every linear layer but the head. Frozen weights need no float32 masters."""
    try:
        import peft
    except ImportError:
        raise UsageError("adapters need `pip install peft`") from None
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules="all-linear"), model)
    except ValueError as error:
        raise UsageError(f"peft cannot add adapters to this model: {brief(error)}") from error
    if packed:
        adapted = [each for each in model.modules() if isinstance(each, peft.tuners.lora.Linear)]
        values = sum(_pack(each.base_layer, each.out_features) for each in adapted)
        # Every rank holds all scales.
        model.register_buffer("scales", torch.empty(values // _BLOCK // 4, device="meta"))
    for param in model.parameters() if dtype else ():
        if param.is_floating_point() and not param.requires_grad:
            param.data = param.data.to(dtype)


def _pack(layer: Any, outputs: int) -> int:
    """Have a layer hold and do what a `Linear4bit` does. Returns the number of its values."""
    values = layer.weight.numel()
    packed = torch.empty(-(-values // 2), 1, dtype=torch.uint8, device="meta")
    layer.weight = nn.Parameter(packed, requires_grad=False)
    layer.forward = partial(_packed_forward, layer, outputs)
    return values


def _packed_forward(layer: Any, outputs: int, x: Tensor) -> Tensor:
    return _PackedProduct.apply(x, layer.weight, layer.bias, (outputs, x.size(-1)))


class _PackedProduct(torch.autograd.Function):
    """It saves the packed weight, and unpacks it for a moment in each pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, shape: Any) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.shape = shape
        return nn.functional.linear(x, x.new_empty(shape).zero_(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # gathers it again
        return gradient @ gradient.new_empty(ctx.shape).zero_(), None, None, None
