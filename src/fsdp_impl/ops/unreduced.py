"""The tensors that hold an unsynced gradient."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.hosts import HostTier
from fsdp_impl.layout import ShardLayout
from fsdp_impl.model.parameter import ShardedParam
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
                _term_of(args[0]).zero_()
                return args[0]
            if function in internals.SCALINGS and args and all(map(_is_number, args[1:])):
                args = (list(map(_term_of, args[0])), *args[1:])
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


class Place(NamedTuple):
    """Where a parameter's pieces lie. A gradient must not refer to the parameter that holds it."""

    tier: HostTier
    layout: ShardLayout
    rank: int
    placements: tuple[Placement, ...]

    @classmethod
    def of(cls, param: ShardedParam) -> "Place":
        """That of a parameter on a host tier."""
        return cls(cast(HostTier, param.tier), param.layout, param.rank, param.spec.placements)

    def shard_in(self, column: Tensor) -> Tensor:
        """The view of this rank's `column` that lies where its shard does."""
        return self.layout.shard_in(column[self.tier.host], self.rank)

    def whole_around(self, column: Tensor) -> Tensor:
        """A whole tensor that is zero but for this rank's `column`."""
        pieces = column.new_zeros((layout := self.layout).padded_numel)
        self.tier.column_of(pieces).copy_(column)
        return layout.from_wire(pieces[: layout.numel].view(layout.wire_shape))


class ColumnGradient(Unreduced):
    """One that has been summed within its host. See [Note: The host tier].

    This rank's term is zero outside its column, so only the column is stored. What asks for the
    local tensor gets that whole term, and from then on this is a plain `Unreduced`.
    """

    place: Place
    _column: Tensor

    @classmethod
    def of(cls, param: ShardedParam, column: Tensor) -> Tensor:
        """`column` has a padded piece for each host. Its dtype may be narrower than `.grad`'s."""
        nothing = column.new_empty(0, dtype=param.grad_dtype)
        gradient = internals.wrap(nothing, param.specs[-1], Unreduced)
        vars(gradient).update(place=Place.of(param), _column=column)
        gradient.__class__ = cls
        return gradient

    def column(self) -> Tensor:
        """The column, which it brings back if it was parked."""
        self._column = self._column.to(internals.stored_local(self).device, non_blocking=True)
        return self._column

    def park(self) -> None:
        """Move the column to host memory. The host never reads it there, so it need not wait."""
        self._column = self._column.to("cpu", non_blocking=True)

    @property
    def device_bytes(self) -> int:
        """What it takes on its device."""
        is_parked = self._column.device != internals.stored_local(self).device
        return 0 if is_parked else self._column.nbytes

    def _make_whole(self, local: Tensor | None = None) -> Tensor:
        if local is None:
            with internals.bookkeeping():
                column = self.column().to(internals.stored_local(self).dtype)
                local = self.place.whole_around(column)
        del self.place, self._column
        self.__class__ = Unreduced  # type: ignore[assignment]
        internals.set_local(self, local)
        return local

    _local_tensor = property(_make_whole, _make_whole)  # type: ignore[arg-type]


def _term_of(tensor: Tensor) -> Tensor:
    """As much of this rank's term as is stored."""
    return tensor.column() if type(tensor) is ColumnGradient else internals.local_or_plain(tensor)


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
    if type(total) is ColumnGradient and other.placements == total.place.placements:
        target, is_cut = total.place.shard_in(total.column()), True
    else:
        target, is_cut = internals.local_of(total), False
    mesh = total.device_mesh
    for axis, (ours, theirs) in enumerate(zip(total.placements, other.placements, strict=True)):
        rank = mesh.get_local_rank(axis)
        if ours != theirs and not (theirs.is_replicate() or is_cut):
            layout = ShardLayout(tuple(target.shape), mesh.size(axis), theirs.dim)  # type: ignore[attr-defined]
            target = layout.shard(target, rank)
        elif ours != theirs and theirs.is_replicate() and rank:
            return  # of the ranks that hold one value, the first adds it
    target.add_(internals.local_of(other), alpha=alpha)
