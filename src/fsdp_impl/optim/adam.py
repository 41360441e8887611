"""The lists that a steady step of Adam or AdamW works on, made with no Python for a parameter.

Nothing is kept for the next step, which would hold memory that the user may move or free.
"""

from itertools import chain, compress, repeat
from operator import and_, eq, is_, is_not, itemgetter, le, not_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fsdp_impl._torch.engine import copy_each, local_of, spec_of
from fsdp_impl._torch.optimizers import AdamGroup, adam_state_names, below_autograd, grad_of
from fsdp_impl.each import read
from fsdp_impl.layout import merge_neighbours

Columns = list[list[Tensor]]  # shards of the weights, gradients and moments; then the step counts

_WAVE_BYTES = 1 << 20
_TINY_BYTES = 1 << 12  # up to which copying a shard in and out costs less than its operations do


class GroupTensors:
    """One parameter group. On the CPU, its biases and norms are stepped as one joined copy."""

    def __init__(self, group: dict[str, Any], columns: Columns) -> None:
        self.waves: list[AdamGroup] = []
        self._tiny: Columns = []
        self._joined: list[Tensor] = []
        if not columns[0] or not columns[0][0].is_cpu:
            self.waves.append((group, columns))
            return
        sizes = read(columns[0], "nbytes")
        vectors = map(eq, read(columns[0], "ndim"), repeat(1))
        is_tiny = list(map(and_, vectors, map(le, sizes, repeat(_TINY_BYTES))))
        tiny = [list(compress(column, is_tiny)) for column in columns]
        if not group["fused"] and _can_join(tiny):
            with below_autograd():
                self._joined = [*map(torch.cat, tiny[:-1]), tiny[-1][0].clone()]
            self._tiny, others = tiny, list(map(not_, is_tiny))
            self.waves.append((group, [[each] for each in self._joined]))
            columns = [list(compress(column, others)) for column in columns]
            sizes = list(compress(sizes, others))
        # Each `foreach` operation would drag all shards through the cache again.
        for wave in merge_neighbours(sizes, _WAVE_BYTES if group["foreach"] else sum(sizes)):
            self.waves.append((group, [column[wave.start : wave.stop] for column in columns]))

    def hand_back(self) -> None:
        """Copy what the step has made of the joined tensors to their parts."""
        if self._tiny:
            *pairs, (step, steps) = zip(self._joined, self._tiny, strict=True)
            del pairs[1]  # the gradients
            sizes = list(map(Tensor.numel, self._tiny[0]))
            for joined, parts in pairs:
                torch.split_with_sizes_copy(joined, sizes, out=parts)
            copy_each(steps, [step] * len(steps))


def _can_join(columns: Columns) -> bool:
    """Fused and 16-bit kernels round the end of a tensor otherwise than the rest."""
    *values, steps = columns
    return (
        set(read(chain(*values), "dtype")) in ({torch.float32}, {torch.float64})
        and all(read(values[0], "is_cpu"))
        and len(set(map(id, steps))) == len(steps) > 1
        and len(set(map(Tensor.item, steps))) == 1
    )


def tensors_by_group(optimizer: Optimizer) -> list[GroupTensors]:
    """Empty for any other optimizer, for a step that makes state, and for unusual tensors."""
    states, lists = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True)), []
    for group in optimizer.param_groups:
        if not (names := adam_state_names(optimizer, group)):
            return []
        grads = list(map(grad_of, group["params"]))
        due = list(map(is_not, grads, repeat(None)))
        params, grads = list(compress(group["params"], due)), list(compress(grads, due))
        try:
            entries = list(map(states.__getitem__, map(id, params)))
            *moments, steps = (list(map(itemgetter(name), entries)) for name in (*names, "step"))
            specs = list(map(spec_of, params))
            alike = all(all(map(is_, map(spec_of, each), specs)) for each in (grads, *moments))
        except (KeyError, AttributeError):  # no state yet, or a tensor that is no DTensor
            return []
        columns = [list(map(local_of, each)) for each in (params, grads, *moments)]
        if not alike or set(map(type, chain(*columns))) - {Tensor}:
            return []
        lists.append((group, [*columns, steps]))
    return [GroupTensors(*each) for each in lists]
