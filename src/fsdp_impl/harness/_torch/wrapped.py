"""A tensor subclass with FSDP2's all-gather hooks, as torchao's float8 weights are."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_KEEP_THE_CLASS = {"_to_copy", "clone", "detach", "new_zeros", "slice", "split", "view"}


class Wrapped(Tensor):
    """It holds a plain tensor, and gathers that unchanged. Its shards must be even."""

    plain: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, plain: Tensor) -> Any:
        form: Any = {"dtype": plain.dtype, "device": plain.device}
        wrapped: Any = Tensor._make_wrapper_subclass(cls, plain.shape, plain.stride(), **form)
        wrapped.plain = plain
        return wrapped

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.plain, (args, kwargs or {}))
        result = operator(*args, **kwargs)
        keeps = operator.overloadpacket.__name__ in _KEEP_THE_CLASS
        return tree_map_only(Tensor, cls, result) if keeps else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors: dict[str, Tensor], *_: Any) -> Tensor:
        return cls(tensors["plain"])

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], None]:
        """What this rank sends."""
        return (self.plain,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """The weight, and the tensors that hold its memory. FSDP2 keeps those, and passes `out`."""
        return (gathered[0], gathered) if out is None else None
