"""The bytes and the arithmetic of an operator."""

import math

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fsdp_impl.harness._torch.dataless import Call
from fsdp_impl.harness.timeline.trace import Cost

_OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}
_IGNORE_INPUT = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_PICK = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_PUT = {"index_add_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_"}


def cost_of(call: Call) -> Cost:
    """Each tensor is taken to cross the memory bus once."""
    flops = _flops(call)
    half = bool(flops) and call.read[0].element_size() <= 2
    return Cost(call.name, _bytes_moved(call), flops, half, "attention" in call.name)


def _bytes_moved(call: Call) -> int:
    read, changed, made = (sum(map(_bytes, each)) for each in (call.read, call.changed, call.made))
    if call.name in _IGNORE_INPUT:
        return made
    if call.name in _PICK:
        return 2 * made
    if call.name in _PUT:
        return 3 * read
    if call.name == "all_gather_copy_in":  # FSDP2's, which fills one rank's part of its output
        return 2 * sum(map(_bytes, call.args[0]))
    overwrites = call.name in _OVERWRITE or "out" in call.kwargs
    return read + made + changed * (1 if overwrites else 2)


def _bytes(tensor: Tensor) -> int:
    """A broadcast tensor is read only once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _flops(call: Call) -> int:
    if call.name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        backward = call.name.endswith("backward")
        query, key = call.read[backward : backward + 2]
        causal = any(each is True for each in call.args)
        products = 5 if backward else 2  # the backward computes the scores again
        return 2 * products * query.numel() * key.size(-2) // (2 if causal else 1)
    if call.name == "_grouped_mm":
        left, right = call.read[:2]
        return 2 * math.prod(left.shape) * right.size(-1)
    if formula := flop_registry.get(call.operator):
        result = call.made[0] if len(call.made) == 1 else None
        if call.name == "convolution_backward":  # its formula wants a place for each gradient
            return 2 * sum(call.args[-1][:2]) * call.read[0].numel() * call.read[2][0].numel()
        return formula(*call.args, **call.kwargs, out_val=result)
    return 0
