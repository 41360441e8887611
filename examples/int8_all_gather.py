"""Gather weights as 8-bit integers: a quarter of the bytes. Shards stay in full precision.

torchrun --standalone --nproc-per-node 2 examples/int8_all_gather.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from fsdp_impl import auto_shard

aten = torch.ops.aten
# Sharding, moving and loading must keep the subclass; arithmetic gives plain tensors.
KEEP_SUBCLASS = {aten.detach, aten.clone, aten.slice, aten.view, aten._to_copy, aten.new_zeros}


def quantize(weight):
    """One scale for each row, so the result does not depend on where shards end."""
    scales = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
    return (weight / scales).round().to(torch.int8), scales


class Int8Gathered(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=values.device
        )

    def __init__(self, values):
        self.values_ = values

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        """Every rank must return the same shapes, so a short shard is padded."""
        rows = -(-outer_size[0] // mesh.size())
        return quantize(nn.functional.pad(self.values_, (0, 0, 0, rows - len(self)))), None

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        integers, scales = gathered
        weight = (integers * scales).to(param_dtype)
        if out is None:
            return weight, (weight,)
        out.data.copy_(weight[: len(out)])  # only torch's FSDP2 passes `out`

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda t: t.values_, (args, kwargs or {}))
        result = func(*inner_args, **inner_kwargs)
        return cls(result) if func.overloadpacket in KEEP_SUBCLASS else result

    def __tensor_flatten__(self):
        return ["values_"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, outer_size, outer_stride):
        return cls(inner["values_"])

    def __repr__(self):
        return f"Int8Gathered({self.values_})"


def gather_linears_as_int8(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(Int8Gathered(layer.weight.detach()))
    return model


def main():
    model = nn.Sequential(nn.Linear(16, 65), nn.GELU(), nn.Linear(65, 1))
    auto_shard(gather_linears_as_int8(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(101):
        x = torch.randn(64, 16, device=model[0].bias.device)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
