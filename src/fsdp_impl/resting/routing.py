"""Choosing how a call on a tensor at rest is run. What DTensor gets right is left to it."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement

from fsdp_impl import quantised
from fsdp_impl._torch import engine
from fsdp_impl._torch import resting as internals
from fsdp_impl.boxes import is_box, sharded_dim
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting import dtensor_faults, gathering, scratch, views, writes
from fsdp_impl.resting.calls import (
    RESHAPE_IN_PLACE,
    Call,
    Kind,
    in_custom_function,
    is_distributed,
    is_tracked,
    tensors_in,
    writes_in_place,
)
from fsdp_impl.resting.mixing import mix
from fsdp_impl.resting.wholes import is_offloaded, reduced, replicated, run_on_replicas

# Reductions that raise on an empty shard, with a value that cannot win them.
_EXTREMES = {"max": -math.inf, "amax": -math.inf, "min": math.inf, "amin": math.inf}
_EXTREMES |= dict.fromkeys(dtensor_faults.NORMS, 0)
# Reductions for which DTensor may communicate, though one rank alone often logs them.
_STATISTICS = {"histc", "mean", "median", "quantile", "std", "std_mean", "var", "var_mean"}
if internals.REDUCES_AT_ONCE:
    _STATISTICS |= {"all", "any", "linalg_norm", "linalg_vector_norm", "max", "min", "norm"}


def route(call: Call) -> Any:
    kind, first = call.kind, call.tensors[0]
    if kind is Kind.BATCHED:
        return _run_batched(call)
    if any(map(scratch.is_own, call.tensors)):
        call = scratch.with_plain_tensors(call)
        return route(call) if any(isinstance(t, DTensor) for t in call.tensors) else call.run()
    if getattr(call.function, "__module__", None) == dist.all_reduce.__module__:
        raise FSDPError(
            f"{call.name} was given a sharded tensor, whose ranks hold different rows. Gradients "
            "are reduced already, and full_tensor() gives the whole of any other."
        )
    if call.name.startswith("embedding") and call.kwargs.get("max_norm") is not None:
        raise FSDPError(
            f"With max_norm, {call.name} would write to a gathered copy of its weight, and the "
            "write would be lost. Call weight.renorm_(2, 0, max_norm) between steps instead."
        )
    if kind is Kind.ALIAS:
        scratch.note_write(first)
        return views.make_alias(call)
    if isinstance(target := call.target, DTensor):
        return writes.write(call, target)
    if not isinstance(first, DTensor) or target is not None:
        return _compute(call)
    if kind is Kind.VIEW and (call.name != "__getitem__" or views.is_basic_index(call.args[1])):
        result = views.make_view(call, first, _whole_to_index(call, first))
        return _copy(call, first) if result is None else result
    if call.name == "contiguous" and (view := views.view_of(first)).copied:
        is_same = call.with_tensor(first, outline := view.outline()).run() is outline
        return first if is_same else _copy(call, first)
    if call.name in RESHAPE_IN_PLACE:
        return views.reshape_in_place(call, first)
    if kind is Kind.RANDOM:
        return writes.draw_like(call, first)
    if kind is Kind.SAMPLED and not call.plain:
        return writes.sample(call, first)
    if kind is Kind.FRESH:
        return _make_fresh(call)
    result = _compute(call)
    if kind is Kind.CAST and first.dtype is torch.bool and result is not first:
        _keep_as_any(result)
    return result


def _make_fresh(call: Call) -> Any:
    """DTensor would take each rank's `new_ones` of a pending sum for a term of another sum."""
    if isinstance(result := call.run(), DTensor):
        _relabel(result, reduced(result.placements))
        scratch.offer(call.name, result)
    return result


def _whole_to_index(call: Call, source: DTensor) -> Tensor | None:
    """What to take rows from, if DTensor must not gather it."""
    if call.name != "__getitem__" or is_tracked(source):
        return None
    if quantised.is_wrapped(source):  # which DTensor cannot pad or join
        return views.gather_base(views.View(source))
    # A fused loss may take rows for each of this rank's chunks.
    return gathering.borrow(source) if in_custom_function() else None


def _copy(call: Call, source: DTensor) -> Any:
    """One process would copy here, though a shard or a gathered copy may have other strides."""
    result = _compute(call)
    is_cut_twice = sum(sharded_dim(place) is not None for place in source.placements) > 1
    if is_cut_twice and not is_box(source.device_mesh, getattr(result, "placements", ())):
        return run_on_replicas(call)  # DTensor would lose track of which pieces a rank has
    return result.clone() if views.shares_storage(result, source) else result


def _compute(call: Call) -> Any:
    plain = [each for each in call.tensors if not isinstance(each, DTensor)]
    dtensor_takes_them = internals.replicates_implicitly() and call.target is None
    if plain and call.kind is not Kind.CAST and not dtensor_takes_them:
        # DTensor takes a single number, but would hand a plain tensor a DTensor as its gradient.
        refused = any(each.numel() != 1 or is_tracked(each) for each in plain)
        refused = refused or all(each.shape == plain[0].shape != () for each in call.tensors)
        is_product = call.kind is Kind.PRODUCT
        if call.target is not None or is_product or (refused and call.kind is Kind.POINTWISE):
            return mix(call)
    views.bring_up_to_date(call.tensors)
    first = call.tensors[0]
    if call.name in _STATISTICS and len(call.tensors) == 1:
        whole = gathering.whole_at_hand(first, may_round=is_tracked(first))  # type: ignore[arg-type]
        if whole is not None:
            whole = whole.to(first.dtype)
            return replicated(call.with_tensor(first, whole).run(), first)  # type: ignore[arg-type]
    if call.name == "dequantize" and quantised.is_wrapped(first):  # a method that DTensor lacks
        return engine.wrap(quantised.dequantised(engine.local_of(first)), engine.spec_of(first))
    if call.name == "equal" and first.shape != call.tensors[1].shape:
        return False  # DTensor would try to shard them alike
    if dtensor_faults.needs_wholes(call):
        return mix(call) if call.plain else run_on_replicas(call)
    try:
        result = call.run()
    except FSDPError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        written = internals.declared_as_written(call.function, call.args, call.kwargs)
        if any(map(is_distributed, tensors_in(written))):
            raise  # a library's kernel would write to a gathered copy
        if call.plain or call.name == "__getitem__":  # an index may be a list
            return mix(call)
        lacks_rule = internals.lacks_sharding_rule(error)
        if call.name in _EXTREMES and not (lacks_rule or engine.local_or_plain(first).numel()):
            return _reduce_empty_shard(call, first)
        if call.target is None and (lacks_rule or is_offloaded(first)):
            return run_on_replicas(call)
        raise
    return run_on_replicas(call) if dtensor_faults.averages_unequal_shards(call, result) else result


def _keep_as_any(tensor: Tensor) -> None:
    """The sum of the ranks' truth values is their maximum, but no longer once they are numbers."""
    if isinstance(tensor, DTensor):
        _relabel(tensor, [Partial("max") if p == Partial("sum") else p for p in tensor.placements])


def _relabel(tensor: DTensor, placements: list[Placement]) -> None:
    """Say that the ranks' parts, which stay as they are, make up the whole in another way."""
    if tuple(placements) != tensor.placements:
        spec = replace(engine.spec_of(tensor), placements=tuple(placements))
        internals.set_local(tensor, engine.local_of(tensor), spec)


def _reduce_empty_shard(call: Call, tensor: Tensor) -> Any:
    local, loser = engine.local_of(tensor), _EXTREMES[call.name]
    if not loser and dtensor_faults.order_of(call) < 0:
        loser = math.inf  # such a norm is ruled by the smallest element
    if not tensor.numel() or not tensor.is_floating_point():
        return call.run()
    shape = [max(size, 1) for size in local.shape]
    internals.set_local(tensor, torch.full(shape, loser, dtype=local.dtype, device=local.device))
    try:
        return call.run()
    finally:
        internals.set_local(tensor, local)


def _unscale_on_host(function: Any, grads: Any, found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler` has not waited for its two numbers, and NCCL cannot join a verdict there."""
    mesh = engine.spec_of(grads[0]).mesh
    torch.accelerator.synchronize()
    views.note_writes(grads)
    function(list(map(engine.local_or_plain, grads)), found_inf, inverse_scale)
    verdict = found_inf.to(mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(verdict, torch.distributed.ReduceOp.MAX, group)
    found_inf.copy_(verdict)


def _run_batched(call: Call) -> Any:
    """An optimizer's kind of call. It goes tensor by tensor if DTensor cannot do it at once."""
    if call.name == "_amp_foreach_non_finite_check_and_unscale_" and is_offloaded(call.tensors[0]):
        return _unscale_on_host(call.function, *call.args)
    method = getattr(Tensor, call.name.removeprefix(internals.FOREACH), None)
    written = tensors_in(call.args[0]) if writes_in_place(call.name) else []
    listed = tensors_in([each for each in call.args if isinstance(each, list | tuple)])
    is_mixed = any(not is_distributed(each) and each.ndim for each in listed)
    writes_to_rows = views.copied_shards and any(views.view_of(each).copied for each in written)
    if method is None or not (is_mixed or writes_to_rows):
        if writes_to_rows:
            raise FSDPError(
                f"{call.name} cannot write to rows of a sharded tensor. Write to each in a loop."
            )
        if views.copied_shards:
            views.bring_up_to_date(call.tensors)
        views.note_writes(written)
        try:
            return call.run()
        except (RuntimeError, ValueError) as error:
            if method is None or not internals.lacks_sharding_rule(error):
                raise
    count = len(next(each for each in call.args if isinstance(each, list | tuple)))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in call.args]
    if not isinstance(call.args[0], list | tuple):  # a number to the power of each
        method = getattr(torch, method.__name__)
    calls = [Call(method, row, call.kwargs) for row in zip(*columns, strict=True)]
    return [route(each) if any(map(is_distributed, each.tensors)) else each.run() for each in calls]
