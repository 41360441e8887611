"""Tensors from before sharding that share a parameter's old memory, as a `state_dict()` does.

A write through one would change the model in one process, and reaches no shard here.
"""

import weakref
from collections.abc import Iterable
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.tracing import WriteProbe
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting.wholes import own_part

NUMBER = "_fsdp_impl_old_memory"
_numbers = count()


class _OldMemory:
    """That of one replaced parameter. Only the user's aliases keep it alive."""

    def __init__(self, name: str, old: Tensor, sharded: Tensor) -> None:
        self.name = name
        self.memory, self.probe = weakref.ref(old.untyped_storage()), WriteProbe(old)
        self._dtype, self._geometry = old.dtype, (old.storage_offset(), old.shape, old.stride())
        self._shard_version = internals.versions_of([sharded])

    def has_lost_a_write(self, sharded: Tensor) -> bool:
        """Not if the shard has been given the same values since, as by a load."""
        if not self.probe.written():
            return False
        self.probe.reset()
        if (memory := self.memory()) is None:
            return internals.versions_of([sharded]) == self._shard_version
        return not self._equals(memory, sharded)

    def _equals(self, memory: torch.UntypedStorage, sharded: Any) -> bool:
        whole = torch.empty(0, dtype=self._dtype, device=memory.device)
        whole.set_(memory, *self._geometry)
        shard = internals.local_of(sharded)
        rows = own_part(whole, sharded.device_mesh, sharded.placements).to(shard)
        return torch.allclose(rows, shard, 0, 0, equal_nan=True)


# By the number on the sharded parameter. A weak reference would keep `Module.to` from swapping it.
watched: dict[int, _OldMemory] = {}


def watch(replacements: list[tuple[str, Tensor, Tensor]]) -> None:
    """Each is a name, an old parameter and its shard. One that was moved has lost its aliases."""
    for number, earlier in list(watched.items()):
        earlier.probe.reset()  # sharding has written to the old ones, which may share a version
        if earlier.memory() is None:
            del watched[number]
    for name, old, sharded in replacements:
        stays = type(old) is nn.Parameter and old.device == sharded.device and not old.is_meta
        if stays and not old.is_inference() and internals.has_aliases(old, but=None):
            number = vars(sharded)[NUMBER] = next(_numbers)
            watched[number] = _OldMemory(name, old, sharded)


def refuse_lost_writes(params: Iterable[Tensor]) -> None:
    """Raise for a write to the old memory of any of these sharded parameters."""
    for param in params:
        number = vars(param).get(NUMBER, -1)
        if (old := watched.get(number)) is None:
            continue
        if old.memory() is None:
            del watched[number]
        if old.has_lost_a_write(param):
            raise FSDPError(
                f"{old.name} was written to through a tensor from before sharding, such as one of "
                "an earlier state_dict(), which the model no longer uses. Load that state dict "
                "after the write, or take a new one. For a copy of your own, clone() it first."
            )
