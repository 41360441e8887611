"""What torch's context parallelism lacks on ranks that have no GPU.

It takes over only the operators of CUDA's attention kernels. So the CPU's kernel is given the name
of one, and all else is torch's own: cutting the inputs, the ring, and merging the results.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F

aten = torch.ops.aten


@contextmanager
def flash_attention_everywhere():
    if torch.get_default_device().type == "cuda":
        yield
        return

    def scaled_dot_product_attention(query, key, value, *, is_causal, scale, **_):
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, 0.0, is_causal, scale=scale)[0]

    library = torch.library.Library("aten", "IMPL")
    for key in "CPU", "PrivateUse1":
        library.impl("_scaled_dot_product_flash_attention", _forward, key)
        library.impl("_scaled_dot_product_flash_attention_backward", _backward, key)
    try:
        with patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention):
            yield
    finally:
        library._destroy()


def _forward(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    output, logsumexp = kernel(query, key, value, dropout, is_causal, scale=scale)
    seed, offset = (torch.zeros(size, dtype=torch.uint64, device="cpu") for size in ((2,), ()))
    lengths = query.size(2), key.size(2)
    return output, logsumexp, None, None, *lengths, seed, offset, query.new_empty(0)


def _backward(*args, scale=None):
    tensors, (dropout, is_causal) = args[:6], args[10:12]
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(*tensors, dropout, is_causal, scale=scale)
