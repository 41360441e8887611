"""Resharding, as a saved-tensor hook: autograd saves a small handle in place of a weight."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.weight import Weight, is_weight
from fsdp_impl.runtime.graph import refuse_stale
from fsdp_impl.runtime.passes import Passes


class _Handle(NamedTuple):
    """A view of a gathered weight, or of one of the plain tensors inside it."""

    bucket: Bucket
    param: ShardedParam
    leaf: int
    version: int  # of the parameter
    seen: int | None  # the version of the gathered copy, which a forward's own writes move too
    since: int
    clock: int
    geometry: tuple[Any, ...]


class _Kept(NamedTuple):
    """A view of a weight that the model holds, and that is in no gathered copy at the moment."""

    tensor: Tensor


class _Wrapper(NamedTuple):
    """A tensor subclass, such as a DTensor, with a weight inside."""

    cls: Any
    inner: dict[str, Any]
    rest: tuple[Any, ...]


class SavedWeights(torch.autograd.graph.saved_tensors_hooks):
    """Hooks that save handles for weights. The rest goes on to the enclosing hooks, if any."""

    def __init__(self, passes: Passes, enclosing: internals.SavedTensorHooks | None) -> None:
        super().__init__(internals.unseen_by_checkpoints(self._pack), self._unpack)
        self.passes = passes
        self._residency, self._enclosing = passes.residency, enclosing

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        del self.pack_hook, self.unpack_hook  # bound methods, which would make a cycle

    @internals.outside_compiler
    def _pack(self, tensor: Tensor) -> Any:
        if (handle := self._handle(tensor)) is not None:
            return handle
        if self._enclosing:
            # A checkpoint counts what it is given, and a kept weight has a handle only at times.
            return (
                _Kept(Tensor.detach(tensor))
                if is_weight(tensor)
                else (self._enclosing[0](tensor), None)
            )
        self._residency.count_activation(tensor)
        # An output that is saved as it is would keep its own graph alive for ever.
        return tensor if tensor.is_leaf else tensor.detach(), internals.version_of(tensor)

    @internals.outside_compiler
    def _unpack(self, packed: Any) -> Tensor:
        self.passes.join_backward()
        if type(packed) is not tuple:
            return self._restore(packed)
        tensor, version = packed
        if self._enclosing:
            return self._enclosing[1](tensor)
        if internals.version_of(tensor) != version:  # autograd skips this check under hooks
            raise _modified(tensor, version)
        return tensor

    def _handle(self, tensor: Tensor) -> _Handle | _Wrapper | None:
        if type(tensor) not in (Tensor, Weight):
            return self._wrapper_handle(tensor) if internals.is_wrapper(tensor) else None
        if not internals.has_storage(tensor):
            return None
        found = self._residency.by_storage.get(internals.storage_key(tensor))
        if found is None:
            return None
        param, leaf, copy = found
        whole = internals.leaves(copy.gathered.wholes[param.position])[leaf]
        if tensor.dtype != whole.dtype or tensor.is_conj() or tensor.is_neg():
            return None
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        version = copy.gathered.versions[param.position]
        # Under hooks of the user's, autograd would not check either.
        checked = not (self._enclosing or copy.gathered.shown or param.extended)
        seen, clock = internals.version_of(whole) if checked else None, self._residency.clock
        return _Handle(copy.bucket, param, leaf, version, seen, copy.since, clock, geometry)

    def _wrapper_handle(self, tensor: Any) -> _Wrapper | None:
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        handles = {n: self._handle(t) for n, t in inner.items() if isinstance(t, Tensor)}
        if not any(handles.values()):
            return None
        inner.update({name: handle for name, handle in handles.items() if handle})
        return _Wrapper(type(tensor), inner, (context, tensor.shape, tensor.stride()))

    def _restore(self, handle: Any) -> Any:
        if isinstance(handle, _Handle):
            refuse_stale(handle.param, handle.version)
            gathered = self._residency.gathered_again(handle.bucket, handle.since, handle.clock)
            whole = gathered.wholes[handle.param.position]
            if handle.seen not in (None, internals.version_of(whole)) and not gathered.shown:
                raise _modified(whole, handle.seen)
            return internals.leaves(whole)[handle.leaf].as_strided(*handle.geometry)
        if isinstance(handle, _Kept):
            return handle.tensor
        if isinstance(handle, _Wrapper):
            inner = {name: self._restore(each) for name, each in handle.inner.items()}
            return handle.cls.__tensor_unflatten__(inner, *handle.rest)
        return handle


def _modified(tensor: Tensor, version: int | None) -> RuntimeError:
    return RuntimeError(
        "A tensor needed for gradient computation has been modified by an inplace "
        f"operation: {tensor.dtype}{list(tensor.shape)} was saved at version {version} "
        f"and is now at version {internals.version_of(tensor)}."
    )
