"""Computing with the root's weights between a forward and its backward.

FSDP2 leaves those whole, so programs mix them with their own rank's numbers, which a DTensor takes
to be the same on all ranks. Other programs rely on DTensors there. So a result is a DTensor that
has a *shadow*: the same computed from the forward's wholes, which is used once it meets data.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import outside_transforms
from fsdp_impl.resting import gathering, views
from fsdp_impl.resting.calls import Call, Kind, is_distributed, is_tracked, tensors_in
from fsdp_impl.resting.owners import Period, Shadow, memory_of, owner_of, shadow_of

_UNSHADOWED = (Kind.BATCHED, Kind.FRESH, Kind.RANDOM, Kind.SAMPLED)


def period_of(tensor: Tensor) -> Period | None:
    """That in which this rank has the whole of `tensor` at hand, and needs no other for it."""
    if shadow := shadow_of(tensor):
        return shadow.period
    view = views.view_of(tensor)
    owner = owner_of(memory_of(view.base))
    if owner is None or not owner.is_at_hand or (is_tracked(tensor) and not view.attached):
        return None
    is_parameter = internals.spec_of(view.base) == internals.spec_of(owner.parameter)
    return owner.period if is_parameter else None


def at_hand(tensor: Tensor) -> Tensor | None:
    """The whole, in the precision of the forward, if that takes no communication."""
    with outside_transforms():
        return gathering.borrow(tensor) if period_of(tensor) else None  # type: ignore[arg-type]


def in_place_of(tensor: Tensor) -> Tensor | None:
    """The shadow, if plain tensors have gone into it, or if it can only be the better answer."""
    shadow = shadow_of(tensor)
    if shadow is None or not is_tracked(tensor):
        return None
    is_as_good = shadow.period.averages and shadow.whole.dtype == tensor.dtype
    return shadow.whole.to(tensor.dtype) if shadow.has_data or is_as_good else None


def run(call: Call, on_shards: Callable[[Call], Any]) -> Any:
    """`on_shards(call)`, with shadows for the results if all operands are at hand."""
    sharded, target = list(filter(is_distributed, call.tensors)), call.target
    periods = {period_of(each) for each in sharded}
    period = periods.pop() if len(periods) == 1 else None
    if period is None or call.kind in _UNSHADOWED or not (target is None or shadow_of(target)):
        return on_shards(call)
    shadows = list(filter(None, map(shadow_of, sharded)))
    has_data = len(sharded) < len(call.tensors) or any(each.has_data for each in shadows)
    on_wholes = call.changing(at_hand, is_distributed)  # type: ignore[arg-type]
    if _takes_rows(call):  # DTensor would gather, and ranks may take any number of rows
        result = _as_dtensor(whole := on_wholes.run(), call.args[0])
        period.shadows[result] = Shadow(period, whole, internals.version_of(result), True)
        return result
    result = on_shards(call)
    made = tensors_in(result)
    is_new = target is not None or not any(each is old for each in made for old in sharded)
    # A view of a parameter is cut from its whole when it is needed.
    is_view = call.kind in (Kind.ALIAS, Kind.VIEW) and not shadows
    if made and all(map(is_distributed, made)) and is_new and not is_view:
        with suppress(RuntimeError):  # the wholes may be in a dtype that the call does not take
            for each, whole in zip(made, tensors_in(on_wholes.run()), strict=True):
                period.shadows[each] = Shadow(period, whole, internals.version_of(each), has_data)
    return result


def _takes_rows(call: Call) -> bool:
    source = call.tensors[0]
    if call.name != "__getitem__" or not (is_distributed(source) and is_tracked(source)):
        return False
    index = call.args[1]
    first = index[0] if isinstance(index, tuple) and index else index
    keeps_rows = first is None or first is ... or (type(first) is slice and first == slice(None))
    return views.is_basic_index(index) and not keeps_rows


def _as_dtensor(whole: Tensor, like: DTensor) -> DTensor:
    mesh = like.device_mesh
    return DTensor.from_local(whole.to(like.dtype), mesh, [Replicate()] * mesh.ndim)
