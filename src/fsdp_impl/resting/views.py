"""Views that remember what they are views of.

DTensor answers a view that cuts across shards, such as a row, with a gathered copy. A write to
that must reach the shards, and a write to the shards makes it stale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import holder_of_values, lacks_sharding_rule, set_local
from fsdp_impl.errors import FSDPError
from fsdp_impl.protocol.meeting import meet_at_users_line
from fsdp_impl.resting import running
from fsdp_impl.resting.calls import Call, tensors_in
from fsdp_impl.resting.wholes import (
    blank_whole,
    is_offloaded,
    own_part,
    reduced,
    replicated,
    run_on_replicas,
    whole_of,
)

VIEW = "_fsdp_impl_view"
FORMULA = "_fsdp_impl_formula"  # see `formulas.py`


@dataclass(eq=False)
class _Copied:
    """A shard's memory, for as long as gathered copies of it live."""

    writes: int = 0  # versions miss a write through `.data`, and a batched one
    whole: Tensor | None = None  # what the last write gathered, if it did
    whole_at: tuple[int, int] | None = None


copied_shards: WeakValueDictionary[running.Memory, _Copied] = WeakValueDictionary()


@dataclass(eq=False)
class View:
    """How a tensor is cut from `base`, which is no view."""

    base: DTensor
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    attached: bool = True  # whether its gradient goes to `base`
    copied: _Copied | None = None  # None if it lies in the shard's memory
    copied_at: tuple[int, int] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of a view is no view."""

    def cut(self, whole: Tensor) -> Tensor:
        """The same view of a plain tensor that stands for `base`."""
        for step in self.steps:
            whole = step(whole)
        return whole

    def outline(self) -> Tensor:
        """The view with no values, laid out as in one process."""
        return self.cut(blank_whole(self.base, "meta"))

    def now(self) -> tuple[int, int]:
        """A value that every write to `base` changes."""
        version = 0 if self.base.is_inference() else internals.version_of(self.base)
        return self.copied.writes if self.copied else 0, version


def view_of(tensor: Any) -> View:
    return vars(tensor).get(VIEW) or View(tensor)


def shares_storage(*tensors: Tensor) -> bool:
    holders = (holder_of_values(internals.local_or_plain(each)) for each in tensors)
    return len(set(map(internals.storage_key, holders))) == 1


def catch_up(tensor: Tensor, *, may_gather: bool = False) -> bool:
    """Give a copy the values that its base has now. False if that would take a gather."""
    view = vars(tensor).get(VIEW)
    if view is None or view.copied is None or view.copied_at == view.now():
        return True
    if view.copied.whole_at == view.now():
        _take_values(tensor, view.copied.whole)
    elif may_gather:
        _take_values(tensor, gather_base(view))
    return view.copied_at == view.now()


def bring_up_to_date(tensors: Iterable[Any]) -> None:
    """Before a read, gather again the copies whose base has changed. Every rank must ask."""
    for tensor in tensors:
        if not catch_up(tensor):
            meet_at_users_line(tensor.device_mesh, "read rows of a sharded tensor that has changed")
            catch_up(tensor, may_gather=True)


def gather_base(view: View) -> Tensor:
    """The whole of the base, in memory of its own that is laid out as in one process."""
    base, whole = view.base, whole_of(view.base)
    own = not shares_storage(whole, base)
    is_laid_out = whole.stride() == base.stride() and not whole.storage_offset()
    if quantised.is_wrapped(base) or (own and is_laid_out):
        return whole.to(base.device)
    return blank_whole(base).copy_(whole)


def share_whole(view: View, whole: Tensor) -> None:
    """Have all copies of the base catch up from `whole`, which has just been written to."""
    if view.copied:
        view.copied.whole, view.copied.whole_at = whole, view.now()


def note_writes(tensors: Iterable[Any]) -> None:
    """Make gathered copies of these stale, the model's own included."""
    if copied_shards or running.with_wholes or running.in_forward:
        sharded = (each for each in tensors if isinstance(each, DTensor))
        bases = [view.base if (view := vars(each).get(VIEW)) else each for each in sharded]
        memories = set(map(running.memory_of, bases))
        for copied in filter(None, map(copied_shards.get, memories if copied_shards else ())):
            copied.writes, copied.whole = copied.writes + 1, None
        for base in bases:
            vars(base).pop(FORMULA, None)  # not every write moves a version
        running.note_writes(memories)


def make_alias(call: Call) -> Any:
    """`.data` and `detach()`."""
    source, alias = call.tensors[0], call.run()
    if spans := vars(source).get(quantised.SPANS):
        vars(alias)[quantised.SPANS] = spans
    is_reduced = isinstance(source, DTensor) and alias.placements != source.placements
    if VIEW in vars(source) or is_reduced:  # as a norm is, by torch 2.16
        _remember(alias, source, replace(view_of(source), attached=False))
    return alias


def make_view(call: Call, source: Any, whole: Tensor | None = None) -> Any:
    """Run a call whose views of `source` remember how they were made. None if it would copy.

    With the `whole` of `source`, it needs no other rank.
    """
    parent, step = view_of(source), _on_outline(call, source)
    outline = parent.outline()
    expected = tensors_in(_take(step, None, outline))
    call = step.with_tensor(step.tensors[0], source)
    if not shares_storage(outline, *expected):
        return None
    catch_up(source)
    try:
        if whole is not None:
            cut = call.with_tensor(source, whole).run()
            own = cut if quantised.is_wrapped(cut) else cut.to(source.dtype, copy=True)
            result = replicated(own, source)
        else:
            result = _squeeze(source, expected[0]) if call.name == "squeeze" else call.run()
    except FSDPError:
        raise
    except (RuntimeError, ValueError) as error:
        # The outline has shown that the call is sound. Gather, if every rank has failed alike.
        is_cut = any(hasattr(place, "dim") for place in source.placements)
        alike = not is_cut or call.name == "as_strided"
        if not (alike or lacks_sharding_rule(error) or is_offloaded(source)):
            raise
        result = run_as_laid_out(call, source)
    for index, tensor in enumerate(tensors_in(result)):
        if tensor is not source:
            take = partial(_take, step, None if tensor is result else index)
            attached = parent.attached and tensor.grad_fn is not None
            view = replace(parent, steps=(*parent.steps, take), attached=attached)
            _remember(tensor, source, view)
    return result


def _remember(tensor: Tensor, source: Tensor, view: View) -> None:
    if not view.copied and not shares_storage(tensor, source):
        view.copied = copied_shards.setdefault(running.memory_of(view.base), _Copied())
        view.copied_at = view.now()
    vars(tensor)[VIEW] = view


def run_as_laid_out(call: Call, source: DTensor) -> Any:
    """`run_on_replicas` with one process's strides, on which views and random draws depend."""
    outline = view_of(source).outline()

    def run(*wholes: Tensor) -> Any:
        by_id = dict(zip(map(id, call.tensors), wholes, strict=True))
        if (whole := by_id[id(source)]).stride() != outline.stride() and 0 not in outline.stride():
            by_id[id(source)] = whole.new_empty_strided(whole.shape, outline.stride()).copy_(whole)
        return call.changing(lambda each: by_id[id(each)], lambda _: True).run()

    return run_on_replicas(Call(run, call.tensors, {}))


def reshape_in_place(call: Call, target: DTensor) -> Any:
    """`t_()` and its kin, which DTensor does to the shard alone or not at all."""
    reshaped = Call(getattr(Tensor, call.name[:-1]), call.args, call.kwargs)
    if not vars(target).get(VIEW):  # views that exist already go on with the old shape
        reshaped = reshaped.with_tensor(target, target.detach())
    result = make_view(reshaped, reshaped.tensors[0])
    internals.set_data(target, result)
    set_local(target, internals.local_of(result), internals.spec_of(result))
    vars(target).update(vars(result))
    return target


def is_basic_index(index: Any) -> bool:
    """Whether indexing with it gives a view."""
    if isinstance(index, tuple):
        return all(not isinstance(each, tuple) and is_basic_index(each) for each in index)
    if isinstance(index, Tensor):
        return not index.ndim and index.dtype not in (torch.bool, torch.uint8)
    if isinstance(index, bool) or hasattr(index, "__len__"):
        return False
    return index is None or index is ... or isinstance(index, slice) or hasattr(index, "__index__")


def _squeeze(source: Tensor, expected: Tensor) -> Tensor:
    """torch 2.11 would also drop a dimension of which only this rank's shard has one row."""
    result = source.unsqueeze(0).squeeze(0)
    for dim in range(source.ndim):
        while result.shape[dim : dim + 1] == (1,) != expected.shape[dim : dim + 1]:
            result = result.squeeze(dim)
    return result


def _take_values(tensor: Any, whole: Tensor) -> None:
    """They are finished values, even if the tensor was a sum that ranks had yet to add up."""
    view, spec = view_of(tensor), internals.spec_of(tensor)
    spec = replace(spec, placements=tuple(reduced(spec.placements)))
    set_local(tensor, own_part(view.cut(whole), spec.mesh, spec.placements), spec)
    view.copied_at = view.now()


def _on_outline(call: Call, source: DTensor) -> Call:
    """The call on a stand-in. Its other tensors give only a shape or a position."""

    def outline(tensor: Tensor) -> Any:
        if tensor is source:
            return torch.empty(tensor.shape, device="meta")
        return (whole_of(tensor) if isinstance(tensor, DTensor) else tensor).tolist()

    if call.name.endswith("_as"):  # the other tensor may be `source` too
        function = getattr(Tensor, call.name.removesuffix("_as"))
        return Call(function, (outline(source), call.tensors[-1].shape), {})
    return call.changing(outline, lambda _: True)


def _take(step: Call, index: int | None, tensor: Tensor) -> Any:
    result = step.with_tensor(step.tensors[0], tensor).run()
    return result if index is None else result[index]
