"""`FSDPModule`: the methods that a sharded module gains, torch's own among them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from types import MethodType
from typing import Any, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from fsdp_impl import each
from fsdp_impl._torch import composable, fsdp2
from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.api.fsdp2_state import FSDP2State
from fsdp_impl.api.save_pretrained import guard_save_pretrained
from fsdp_impl.comm.custom import Collectives
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.table import ParameterTable
from fsdp_impl.model.unit import UNIT, Unit, unit_of, units_in
from fsdp_impl.ops.offload import pin_shards
from fsdp_impl.precision import has_own_grad_dtype
from fsdp_impl.resting import running
from fsdp_impl.runtime.call import SubmoduleEntry, current_passes, run_unit
from fsdp_impl.runtime.roots import passes_of
from fsdp_impl.runtime.unsharding import unshard
from fsdp_impl.state.unfilled import rebuilding_buffers
from fsdp_impl.traceable.boundary import register_forward_method


def _hint(self: Any, *args: Any, **kwargs: Any) -> None:
    """Tunes FSDP2's runtime and changes no result. It has no effect here."""


class FSDPModule(fsdp.FSDPModule):
    """A module that `fully_shard` has made a unit. docs/migrating.md lists every method."""

    _unsharded_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Make a plain module: a slice of a Sequential is built from its class, and is no unit."""
        return cls._unsharded_class(*args, **kwargs)

    @internals.frame_outside_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module, hooks included, with its weights gathered."""
        call = super().__call__  # type: ignore[misc]
        return run_unit(vars(self)[UNIT], cast(nn.Module, self), call, args, kwargs, True)

    def __setattr__(self, name: str, value: Any) -> None:
        if fsdp2.is_registered_forward_method(value):
            value = _as_forward_method(self, value.__wrapped__)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._unsharded_class,), cast(nn.Module, self).__getstate__()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards inside may leave their reduction unfinished; the first outside finishes it."""
        before = {unit: (unit.sync_gradients, unit.sync_replicas) for unit in _units(self, True)}
        self.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            for unit, flags in before.items():
                unit.sync_gradients, unit.sync_replicas = flags

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """Say whether backwards must leave reduced gradients. False is as in `no_sync`."""
        for unit in _units(self, recurse):
            unit.sync_gradients = unit.sync_replicas = bool(requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Say whether backwards also reduce across the replicas of a 2-D mesh."""
        for unit in _units(self, recurse):
            unit.sync_replicas = bool(requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Say whether gathered weights are freed after the forward."""
        if not isinstance(reshard_after_forward, bool):
            raise FSDPError(
                f"set_reshard_after_forward takes a bool, not {reshard_after_forward!r}. Pass a "
                "group size to fully_shard."
            )
        for unit in _units(self, recurse):
            unit.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """Say whether weights that were kept for the backward are freed after it."""
        for unit in _units(self, recurse):
            unit.reshard_after_backward = bool(reshard_after_backward)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide summed gradients by `factor`: this unit's, and those below it that have none."""
        if not math.isfinite(factor := float(factor)) or factor <= 0:
            raise FSDPError(f"The gradient divide factor must be a positive number, not {factor}.")
        _unit(self).divide_factor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_static_graph(self, static_graph: bool = True) -> None:
        """Promise that all ranks always run the same units and use the same parameters.

        The model then exchanges no control messages, so a broken promise is not noticed.
        """
        _unit(self).static_graph = bool(static_graph)

    def set_modules_to_forward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        """Gather `len(modules)` units ahead of this one's forward, in the order of the last."""
        _unit(self).forward_prefetch = _count_units(modules)

    def set_modules_to_backward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        """Gather `len(modules)` units ahead of this one's backward, in the order of the last."""
        _unit(self).backward_prefetch = _count_units(modules)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Reduce on a second process group, beside the gathers. Every rank must call it."""
        for unit in _units(self, recurse):
            transport = unit.settings.transport_on(unit.mesh.backend, unit.mesh.device)
            queues = transport.name != "direct" and unit.mesh.shards > 1
            # The group is made now, where the ranks are in step.
            unit.separate_reductions = bool(enable and queues and unit.mesh.second_group)

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Have the next gathers wait for `event`, recorded after an optimizer's step."""
        event.wait()  # gathers follow the current stream

    def unshard(self, async_op: bool = False) -> fsdp.UnshardHandle | None:
        """Show this unit's whole parameters until `reshard`, or until it has run."""
        handle = _UnshardHandle(_unit(self))
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Undo `unshard`, and free this unit's gathered and kept weights."""
        if (passes := passes_of(unit := _unit(self))) and unit in passes.structure.parts_of:
            for view in list(passes.views.open):
                if not view.scoped and unit in view.units:
                    passes.views.end(view, compare=True)
            for part in passes.structure.parts_of[unit]:
                passes.release(part.bucket)

    def finalize_backward(self, *, async_op: bool = False) -> _Finished | None:
        """Reduce what unsynced backwards left, as far as gradient sync is on now."""
        if passes := passes_of(_unit(self)):
            if passes.history.has_unreduced and not passes.views.solo_units:
                passes.reduce_unsynced("finalize_backward", force_sync=False)
            passes.residency.end_pass(keep=False)
            passes.views.after_pass(backward=True)
        return _Finished() if async_op else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gradients stay with the shards, also while whole parameters are shown."""
        running.settle()
        modules = cast(nn.Module, self).modules()
        params = [param for module in modules for param in stored_parameters(module).values()]
        if set_to_none:
            with internals.without_subclass_functions():
                return each.call(internals.set_grad, params, repeat(None))
        holder = nn.Module()
        internals.own_parameters(holder).update((str(id(param)), param) for param in params)
        holder.zero_grad(set_to_none)

    def reset_iter_state(self) -> None:
        """Never needed: a pass that raises is wound down by itself."""

    set_is_last_backward = _hint
    set_unshard_in_backward = _hint
    set_reduce_scatter_unused_params = _hint
    set_reduce_scatter_max_input_buffers = _hint
    set_manual_backward_finalization = _hint
    set_unshard_in_current_stream = _hint
    set_keep_unsharded_storage = _hint
    _set_unshard_async_op = _hint

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Take this unit's messages from the process group's own allocator, if it has one."""
        if enable or _unit(self).registered == "group":
            _register_memory(_unit(self), "group" if enable else None)

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """On NCCL, gather this unit in symmetric memory. Every rank must call it.

        Its gradients are reduced there too after `set_force_sum_reduction_for_comms(True)`.
        """
        mesh = (unit := _unit(self)).mesh
        if c10d.start_symmetric_memory(mesh.groups[-1], mesh.device, backend):
            _register_memory(unit, "symmetric")

    def set_custom_all_gather(self, comm: Any) -> None:
        """Gather this unit's weights with `comm`, an `AllGather` as FSDP2 defines it."""
        _customise(_unit(self), all_gather=comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Reduce this unit's gradients among its shards with `comm`, a `ReduceScatter`."""
        _customise(_unit(self), reduce_scatter=comm)

    def set_custom_all_reduce(self, comm: Any) -> None:
        """Reduce this unit's gradients among its replicas with `comm`, an `AllReduce`."""
        _customise(_unit(self), all_reduce=comm)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.Stream | None = None
    ) -> None:
        """Call `hook` on this unit's reduced shards, as one flat tensor that it may change."""
        _customise(_unit(self), hook=hook, hook_stream=stream)

    def set_reduce_scatter_input_fn(self, fn: Any, /, *, recurse: bool = True) -> None:
        """Have `fn` lay out the whole gradients in the buffer that is reduced."""
        for unit in _units(self, recurse):
            _customise(unit, prepare_input=fn)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Never ask a custom collective for a mean. The engine's own always sum."""
        _unit(self).only_sums = bool(enable)

    def get_all_gather_copy_in_stream(self) -> torch.Stream | None:
        """The stream on which shards are read for a gather: the current one."""
        return internals.current_stream(_unit(self).mesh.device)

    def _get_fsdp_state(self) -> Any:
        return composable.state_of(cast(nn.Module, self))

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """Buffers that no state dict holds, such as rotary tables, are rebuilt, not left empty."""
        with rebuilding_buffers(cast(nn.Module, self)):
            return super().to_empty(device=device, recurse=recurse)  # type: ignore[misc]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Conversions swap a DTensor with a new one, and the user's attributes with it."""
        running.settle()
        self.reshard()
        if passes := passes_of(_unit(self)):
            passes.drop_copies()
        modules = list(cast(nn.Module, self).modules())
        params = [param for module in modules for param in stored_parameters(module).values()]
        attributes = [dict(vars(param)) for param in params]
        # The swap would round the gradient of a parameter that has a `grad_dtype`, and lose that.
        chosen = [(p, p.grad_dtype, p.grad) for p in params if has_own_grad_dtype(p)]
        each.assign((param for param, _, _ in chosen), "grad", repeat(None))
        result = super()._apply(fn, recurse)
        for param, kept in zip(params, attributes, strict=True):
            vars(param).update(kept)
        for param, dtype, grad in chosen:
            param.grad_dtype, param.grad = dtype, None if grad is None else grad.to(param.device)
        for table in map(internals.own_parameters, modules):
            if isinstance(table, ParameterTable):
                table.refuse_lost_writes("")  # takes note of the new storages
        if (unit := _unit(self)).pin_memory:
            shards = (internals.local_of(param) for param in params if isinstance(param, DTensor))
            pin_shards(filter(unit.pins, shards))
        return result


class _Finished:
    """The handle of work that is done already."""

    def wait(self) -> None:
        pass


class _UnshardHandle(fsdp.UnshardHandle):
    """An `unshard` that happens when it is waited for."""

    def __init__(self, unit: Unit) -> None:
        self._unit: Unit | None = unit

    def wait(self) -> None:
        unit, self._unit = self._unit, None
        passes = passes_of(unit) if unit else None
        # During a pass, the plan prefetches and every read gathers.
        if unit and not (passes and (passes.computing or passes.views.solo_units)):
            unshard(current_passes(unit), [unit], scoped=False)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Have a method of a sharded module run as its forward does. Other modules are left alone."""
    if not isinstance(module, FSDPModule):
        register_forward_method(module, method_name)
        return
    method = getattr(module, method_name, None)
    if not callable(method):
        raise FSDPError(f"{type(module).__name__} has no method {method_name!r} to register.")
    setattr(module, method_name, _as_forward_method(module, method))


def _as_forward_method(module: FSDPModule, method: Callable[..., Any]) -> MethodType:
    if isinstance(method, MethodType) and method.__self__ is module:
        function = method.__func__  # so that a copy of the module runs its own
    else:
        function = functools.wraps(method)(lambda _, *args, **kwargs: method(*args, **kwargs))
    return MethodType(_entering_unit(function), module)


def _customise(unit: Unit, **changes: Any) -> None:
    before = unit.collectives or Collectives()
    if any(getattr(before, name) is not value for name, value in changes.items()):
        unit.collectives = replace(before, **changes)
        if passes := passes_of(unit):
            passes.structure.index.outdate()


def _register_memory(unit: Unit, memory: Any) -> None:
    if unit.registered != memory:
        unit.registered = memory
        if passes := passes_of(unit):
            passes.structure.index.outdate()


def share_comm_ctx(modules: list[FSDPModule]) -> None:
    """FSDP2's way to have several roots share streams. Here they always do."""
    if strays := [module for module in modules if not isinstance(module, FSDPModule)]:
        raise ValueError(f"share_comm_ctx takes sharded modules, not {type(strays[0]).__name__}.")


def make_unit_module(module: nn.Module, unit: Unit) -> None:
    vars(module)[UNIT] = unit
    vars(module).pop(internals.CALL, None)
    if isinstance(compiled := vars(module).get(internals.COMPILED_CALL), SubmoduleEntry):
        vars(module)[internals.COMPILED_CALL] = compiled.replaces
    composable.mark_as_sharded(module, FSDP2State(module))
    module.register_state_dict_pre_hook(_conclude_audit)
    guard_save_pretrained()
    module.__class__ = _sharded_class(cast(type, type(module)))


def _conclude_audit(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Weights that have missed a write must not be saved."""
    if (unit := unit_of(module)) and (passes := passes_of(unit)):
        passes.audit.wait_for_verdicts()


@functools.cache
def _sharded_class(cls: Any) -> type:
    @functools.wraps(cls.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return cls.forward(self, *args, **kwargs)  # which may be replaced after sharding

    namespace: dict[str, Any] = {
        "_unsharded_class": cls,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,  # transformers keeps tables by `str(type(model))`
        "forward": _entering_unit(forward),
    }
    # Code for FSDP2 looks for `cls` third in the MRO. torch's class goes behind `nn.Module`, so
    # that `super()` never reaches its methods.
    bases = tuple(dict.fromkeys((FSDPModule, cls, nn.Module, fsdp.FSDPModule)))
    return type(cls)(f"FSDP{cls.__name__}", bases, namespace)


def _entering_unit(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        unit = self._fsdp_impl_unit
        if unit.active:
            return function(self, *args, **kwargs)
        return run_unit(unit, self, MethodType(function, self), args, kwargs)

    return method


def _blank(cls: type) -> nn.Module:
    return object.__new__(_sharded_class(cls))


def _unit(module: FSDPModule) -> Unit:
    return cast(Unit, unit_of(cast(nn.Module, module)))


def _count_units(modules: list[Any]) -> int:
    for module in (modules := list(modules)):
        if not isinstance(module, FSDPModule):
            raise FSDPError(
                f"Only units can be prefetched, and a {type(module).__name__} was given. Shard it "
                "first, or leave it out."
            )
    return len({_unit(cast(FSDPModule, module)) for module in modules})


def _units(module: FSDPModule, recurse: bool) -> list[Unit]:
    return units_in(cast(nn.Module, module)) if recurse else [_unit(module)]
