"""What a run with no peers and no memory needs of torch's internals."""

import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_impl._torch.engine import has_storage, storage_key


def join_fake_group(world: int) -> None:
    """Become rank 0 of `world` ranks that do not exist: every collective is done at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, on the meta device too."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented  # it comes back here with its local tensors
        known = set(map(storage_key, _stored((args, kwargs))))
        result = func(*args, **(kwargs or {}))
        for tensor in _stored(result):
            if (key := storage_key(tensor)) not in known:
                known.add(key)
                storage = tensor.untyped_storage()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self.live += nbytes
        self.peak = max(self.peak, self.live)


def _stored(values: Any) -> list[Tensor]:
    return [v for v in _pytree.tree_leaves(values) if isinstance(v, Tensor) and has_storage(v)]
