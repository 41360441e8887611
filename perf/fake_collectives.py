"""Collectives for a fake group that cost every engine the same.

Torch's fake all-gather makes a copy for each rank and each tensor, where NCCL launches once, and in
torch 2.11 its reduce-scatter leaves the output as it finds it.
"""

import torch
import torch.distributed as dist

# Torch 2.11's names come first.
_METHODS = (
    *("_allgather_base", "allgather_into_tensor_coalesced"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)


class _Done:
    def wait(self):
        return True


def even_out_fake_collectives():
    """In this process, each call now fills its outputs with zeros, in one operation."""

    def fill(group, outputs, *_):
        torch._foreach_zero_([outputs] if isinstance(outputs, torch.Tensor) else outputs)
        return _Done()

    for name in _METHODS:
        setattr(dist.ProcessGroup, name, fill)
