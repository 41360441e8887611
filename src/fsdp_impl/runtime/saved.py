"""Resharding, as a saved-tensor hook: autograd saves a small handle in place of a weight.

What is not a weight goes on to the enclosing hook, such as a checkpoint's. A model whose weights
are all kept runs without the hook, unless an earlier graph is alive or other hooks are in force.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.weight import WEIGHT_CLASSES, FreedWeight, Weight
from fsdp_impl.runtime.arrivals import modified_before_backward
from fsdp_impl.runtime.passes import Passes


class _Handle(NamedTuple):
    """A view of a gathered weight, or of one of the plain tensors inside it."""

    bucket: Bucket
    param: ShardedParam
    leaf: int
    version: int  # of the parameter
    seen: int | None  # the version of the weight, which a forward's own writes move too
    is_weight: bool  # itself, and not a view
    since: int
    clock: int
    geometry: tuple[Any, ...]


class _Kept(NamedTuple):
    """An alias of a weight that lingers."""

    tensor: Tensor


class _Wrapper(NamedTuple):
    """A tensor subclass, such as a DTensor, with a weight inside."""

    cls: Any
    inner: dict[str, Any]
    rest: tuple[Any, ...]


class _Unpacked(threading.local):
    """The weights that have just been unpacked for a custom Function, by their storage."""

    def __init__(self) -> None:
        self.weights: dict[int, _Handle] = {}


_unpacked = _Unpacked()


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
        if type(tensor) is Weight:  # on a shard's own memory, which an alias may hold for free
            tensor = Tensor.detach(tensor)
        # Also one that is recomputed or offloaded, since that is done for want of memory.
        self._residency.count_activation(tensor)
        if self._enclosing:
            # A checkpoint counts what it is given, and a kept weight has a handle only at times.
            return (
                _Kept(Tensor.detach(tensor))
                if self._residency.is_lingering(tensor)
                else (self._enclosing[0](tensor), None)
            )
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
        if type(tensor) is FreedWeight:
            tensor.slot.source.fill()
        if type(tensor) not in (Tensor, Weight, internals.FakeTensor):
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
        with internals.without_subclass_functions():
            seen = _version_of_weight(param) if checked else None
        when = copy.since, self._residency.clock
        return _Handle(
            copy.bucket, param, leaf, version, seen, type(tensor) is Weight, *when, geometry
        )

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
            param = handle.param
            with internals.without_subclass_functions():
                if internals.version_of(param.dtensor) != handle.version:
                    raise modified_before_backward(param)
            gathered = self._residency.gathered_again(handle.bucket, handle.since, handle.clock)
            with internals.without_subclass_functions():
                if handle.seen not in (None, _version_of_weight(param)):
                    raise _modified(param.slot.weight, handle.seen)
            values = internals.leaves(gathered.wholes[param.position])[handle.leaf]
            if handle.is_weight and internals.in_custom_function():
                _unpacked.weights[internals.storage_key(values)] = handle
            return values.as_strided(*handle.geometry)
        if isinstance(handle, _Kept):
            return handle.tensor
        if isinstance(handle, _Wrapper):
            inner = {name: self._restore(each) for name, each in handle.inner.items()}
            return handle.cls.__tensor_unflatten__(inner, *handle.rest)
        return handle


def are_ours(hooks: internals.SavedTensorHooks) -> bool:
    return isinstance(getattr(hooks[0], "__self__", None), SavedWeights)


def with_weights(saved: tuple[Any, ...]) -> tuple[Any, ...]:
    """A custom Function's saved tensors, with each weight in place of its unpacked copy.

    The Function may read the weight's attributes, or add to its `.grad`.
    """
    if not _unpacked.weights:
        return saved
    handles, _unpacked.weights = _unpacked.weights, {}

    def restored(tensor: Any) -> Any:
        is_plain = type(tensor) is Tensor and tensor.is_leaf and internals.has_storage(tensor)
        handle = handles.get(internals.storage_key(tensor)) if is_plain else None
        if handle is None or (tensor.shape, tensor.stride()) != handle.geometry[:2]:
            return tensor
        weight = handle.param.slot.source.fill()
        return weight if weight.requires_grad == tensor.requires_grad else tensor

    return tuple(map(restored, saved))


def _version_of_weight(param: ShardedParam) -> int | None:
    """A freed one must be asked with `__torch_function__` turned off."""
    weight = param.slot.weight
    return internals.version_of(weight) if type(weight) in WEIGHT_CLASSES else None


def _modified(tensor: Tensor, version: int | None) -> RuntimeError:
    return RuntimeError(
        "A tensor needed for gradient computation has been modified by an inplace "
        f"operation: {tensor.dtype}{list(tensor.shape)} was saved at version {version} "
        f"and is now at version {internals.version_of(tensor)}."
    )
