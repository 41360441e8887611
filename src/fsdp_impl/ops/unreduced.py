"""The tensor that holds an unsynced gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.layout import ShardLayout
from fsdp_impl.nested import replace_tensors
from fsdp_impl.resting.tensor import Resting


class Unreduced(Resting):
    """A `Partial("sum")` DTensor with the in-place operations on `.grad` that torch's lacks.

    Users may zero or scale it, and autograd may add a sharded gradient, such as a weight penalty's.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return internals.wrap(internals.local_of(self).clone(), internals.spec_of(self), Unreduced)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_dtensor(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with internals.without_subclass_functions():
            if function is Tensor.zero_:
                internals.local_of(args[0]).zero_()
                return args[0]
            if function in internals.SCALINGS and args and all(map(_is_number, args[1:])):
                args = ([internals.local_or_plain(tensor) for tensor in args[0]], *args[1:])
                return function(*args, **kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Autograd adds from C++, which comes only here. torch 2.11 never does, and raises."""
        kwargs = kwargs or {}
        if operation is torch.ops.aten.add_.Tensor and _is_less_partial(args[1], args[0]):
            _add_own_term(*args, **kwargs)
            return args[0]
        args, kwargs = replace_tensors((args, kwargs), lambda t: isinstance(t, cls), _as_dtensor)
        return operation(*args, **kwargs)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _as_dtensor(tensor: Tensor) -> Tensor:
    return internals.wrap(internals.local_of(tensor), internals.spec_of(tensor))


def _is_less_partial(other: Any, total: Any) -> bool:
    return (
        isinstance(other, DTensor)
        and (other.device_mesh, other.shape) == (total.device_mesh, total.shape)
        and all(
            ours == theirs or (ours.is_partial("sum") and not theirs.is_partial())
            for ours, theirs in zip(total.placements, other.placements, strict=True)
        )
    )


def _add_own_term(total: DTensor, other: DTensor, alpha: float = 1) -> None:
    mesh, target = total.device_mesh, internals.local_of(total)
    for axis, (ours, theirs) in enumerate(zip(total.placements, other.placements, strict=True)):
        rank = mesh.get_local_rank(axis)
        if ours != theirs and not theirs.is_replicate():
            layout = ShardLayout(tuple(target.shape), mesh.size(axis), theirs.dim)  # type: ignore[attr-defined]
            target = layout.shard(target, rank)
        elif ours != theirs and rank:
            return  # of the ranks that hold one value, the first adds it
    target.add_(internals.local_of(other), alpha=alpha)
