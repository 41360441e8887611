"""A reduce-scatter that sends what NCCL's ring sends. Gloo's own sends twice as much."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
import torch.distributed as dist

from fsdp_impl.comm.wire import Wire

_TAG = 71  # any that the engine's own messages do not have


def reduce_scatter(piece, whole, group):
    """Each sum begins at the rank after its owner, and grows on its way round the ring."""
    size, rank = group.size(), group.rank()
    parts = whole.view(size, -1)
    passed_on = parts[rank - 1]
    for distance in range(2, size + 1):
        received = torch.empty_like(passed_on)
        # The receive comes first, or the word that it is ready would queue behind the data.
        works = [group.recv([received], (rank - 1) % size, _TAG)]
        works.append(group.send([passed_on], (rank + 1) % size, _TAG))
        for work in works:
            work.wait()
        passed_on = received.add_(parts[rank - distance])
    piece.view(-1).copy_(passed_on)


class RingReduceScatter:
    """For FSDP2's `set_custom_reduce_scatter`, which on the CPU waits for it at once."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        reduce_scatter(output_tensor, input_tensor, group)
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(group.size())


class RingWire(Wire):
    """For this engine's collective transport. As gloo's collectives do, it runs in a thread."""

    def reduce_scatter(self, pieces, wholes):
        return [_Work(_thread_of(self.group).submit(self._rings, list(pieces), list(wholes)))]

    def _rings(self, pieces, wholes):
        for piece, whole in zip(pieces, wholes, strict=True):
            reduce_scatter(piece, whole, self.group)


@cache
def _thread_of(group):
    return ThreadPoolExecutor(1)


class _Work:
    def __init__(self, future):
        self.wait = future.result
