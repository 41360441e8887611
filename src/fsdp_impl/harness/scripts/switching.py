"""Gives torch's `fully_shard`, and this package's functions, the meaning that a run asks for."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

import fsdp_impl
from fsdp_impl._torch import fsdp2
from fsdp_impl.api.auto import choose_units
from fsdp_impl.harness._torch.scripts import plain_local
from fsdp_impl.harness._torch.training import BatchNorm
from fsdp_impl.harness.adapters import Fsdp2Adapter
from fsdp_impl.harness.scripts import reference
from fsdp_impl.harness.scripts.messages import FSDP2, REFERENCE, Order
from fsdp_impl.harness.scripts.probe import Probe
from fsdp_impl.harness.tensors import cast_floats, rounding_of, whole
from fsdp_impl.pretrained.loading import open_weights

_torchs_fully_shard = fsdp2.fully_shard


def switch(order: Order, probe: Probe) -> None:
    """For the rest of the process. Comes before the probe is installed, which wraps it."""
    torchs: Callable[..., Any]
    if order.engine in (REFERENCE, FSDP2):
        stand_ins = (_OnTheReference if order.engine == REFERENCE else _OnFsdp2)(order, probe)
        functions, torchs = stand_ins.install(), stand_ins.torchs_fully_shard
    else:
        fsdp_impl.install()
        functions, torchs = {}, fsdp_impl.fully_shard

    def chosen(name: str) -> Any:
        return functions.get(name) or getattr(fsdp_impl, name, _unchanged)

    def shard_optimizer(optimizer: Any, **options: Any) -> Any:
        probe.owners_keep_state = True
        return of_the_engine(optimizer, **options)

    of_the_engine = chosen("shard_optimizer")
    for name in ("fully_shard", "auto_shard", "data_parallel", "auto_wrap_bn"):
        functions[name] = _watched(chosen(name), probe)
    functions["clip_grad_norm_"] = probe.watching_clips(chosen("clip_grad_norm_"))
    functions |= {"shard_optimizer": shard_optimizer, "install": lambda: None}
    fsdp2.redirect("fully_shard", _watched(torchs, probe))
    for name, function in functions.items():
        _rebind(name, function)


def _unchanged(optimizer: Any, **options: Any) -> Any:
    return optimizer


def _rebind(name: str, function: Any) -> None:
    """In the package, in the function's own module, and in the integrations that import it."""
    old = getattr(fsdp_impl, name, function)
    setattr(fsdp_impl, name, function)
    for path, module in list(sys.modules.items()):
        ours = path == old.__module__ or path.startswith("fsdp_impl.integrations.")
        if ours and vars(module).get(name) is old:
            setattr(module, name, function)


def _watched(shard: Callable[..., Any], probe: Probe) -> Callable[..., Any]:
    @functools.wraps(shard)
    def watched(*args: Any, **options: Any) -> Any:
        target: Any = args[0] if args else options.get("module", options.get("model"))
        modules = [module for module in _listed(target) if isinstance(module, nn.Module)]
        if options.get("ignored_params") is not None:  # it may be a generator
            options["ignored_params"] = set(options["ignored_params"])
        left_alone = list(options.get("ignored_params") or ())
        if options.get("single_rank_pg"):
            left_alone = [p for norm in _batch_norms(target) for p in norm.parameters()]
        with probe.sharding(modules, options.get("mp_policy"), left_alone):
            return shard(*args, **options)

    return watched


def _listed(target: Any) -> list[Any]:
    return list(target) if isinstance(target, list | tuple) else [target]


def _is_unit(module: nn.Module) -> bool:
    return isinstance(module, fsdp.FSDPModule)


def _batch_norms(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, BatchNorm) and not _is_unit(m)]


def _device(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    cards = torch.get_device_module(mesh.device_type)
    return torch.device(mesh.device_type, cards.current_device())


class _StandIns:
    """This package's functions, spelled with another `fully_shard`."""

    def __init__(self, order: Order, probe: Probe) -> None:
        self.order, self.probe = order, probe

    def install(self) -> dict[str, Any]:
        """Returns what replaces each of this package's functions."""
        vars(fsdp_impl)["FSDPModule"] = fsdp.FSDPModule  # for `isinstance`
        names = ("fully_shard", "auto_shard", "auto_wrap_bn", "data_parallel", "clip_grad_norm_")
        return {name: getattr(self, name) for name in names} | {"shard_optimizer": _unchanged}

    def fully_shard(self, module: Any, **options: Any) -> Any:
        raise NotImplementedError

    def torchs_fully_shard(self, module: Any, **options: Any) -> Any:
        raise NotImplementedError

    def load_weights(self, model: Any, source: Any, revision: str | None, mesh: DeviceMesh) -> None:
        raise NotImplementedError

    @functools.cached_property
    def default_mesh(self) -> DeviceMesh:
        return init_device_mesh(self.order.device, (int(os.environ["WORLD_SIZE"]),))

    def auto_shard(
        self,
        model: Any,
        *,
        mesh: DeviceMesh | None = None,
        policy: Any = None,
        weights: Any = None,
        revision: str | None = None,
        master_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Any:
        """The engine is asked which modules are units, since a policy casts at their borders."""
        for parameter in model.parameters() if master_dtype else ():
            if parameter.requires_grad and parameter.is_floating_point():
                parameter.data = parameter.to(master_dtype)
        units, inner = choose_units(model, policy), dict(options)
        if isinstance(precision := options.get("mp_policy"), fsdp_impl.MixedPrecision):
            inner["mp_policy"] = dataclasses.replace(precision, output_dtype=None)
        for norm in _batch_norms(model):
            self.fully_shard(norm, mesh=mesh, ignored_params=options.get("ignored_params"))
        for unit in (*units, model):
            if not _is_unit(unit):
                self.fully_shard(unit, mesh=mesh, **(options if unit is model else inner))
        if weights is not None:
            self.load_weights(model, weights, revision, mesh or self.default_mesh)
        return model

    def auto_wrap_bn(self, module: Any, *, mesh: Any = None, single_rank_pg: bool = False) -> Any:
        for norm in _batch_norms(module):
            ignored = set(norm.parameters()) if single_rank_pg else None
            self.fully_shard(norm, mesh=mesh, ignored_params=ignored)
        return module

    def data_parallel(
        self, model: Any, mesh: Any, mode: Any = None, mp_policy: Any = None, shard_dim: int = 0
    ) -> Any:
        return self.fully_shard(model, mesh=mesh, mp_policy=mp_policy, grad_reduction="sum")

    def clip_grad_norm_(self, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameter for parameter in parameters if parameter.numel()]
        norm = whole(nn.utils.clip_grad_norm_(parameters, *args, **kwargs))
        return norm.to(torch.promote_types(norm.dtype, torch.float32))


class _OnTheReference(_StandIns):
    def install(self) -> dict[str, Any]:
        reference.Reducer(control=self.order.control is not None).install()
        fsdp2.redirect("register_fsdp_forward_method", reference.register_fsdp_forward_method)
        fsdp2.redirect("share_comm_ctx", lambda modules: None)
        self.probe.before_first_use = self._join_draws
        return super().install() | {
            "register_fsdp_forward_method": reference.register_fsdp_forward_method,
            "unsharded": reference.unsharded,
        }

    def fully_shard(self, module: Any, *, mesh: Any = None, **options: Any) -> Any:
        mesh = mesh or self.default_mesh
        reference.fully_shard(_listed(module), mesh, _device(mesh), **options)
        return module

    torchs_fully_shard = fully_shard

    def auto_shard(self, model: Any, **options: Any) -> Any:
        """It chooses the mesh, so a script may ask a parameter which that is."""
        super().auto_shard(model, **options)
        for parameter in model.parameters():
            if not isinstance(parameter, DTensor):
                parameter.device_mesh = options.get("mesh") or self.default_mesh
        return model

    def load_weights(self, model: Any, source: Any, revision: str | None, mesh: DeviceMesh) -> None:
        reference.load_weights(model, source, revision, _device(mesh))

    def _join_draws(self, model: nn.Module) -> None:
        if reference.join_draws(model):
            note = (
                "Ranks have different seeds, and gave a model different weights after sharding it. "
                "The reference takes each shard from its own rank, as sharding does."
            )
            self.probe.facts.notes[note] = None


class _OnFsdp2(_StandIns):
    def __init__(self, order: Order, probe: Probe) -> None:
        super().__init__(order, probe)
        self._harness_seed = torch.initial_seed()
        self._summing: set[nn.Module] = set()

    def install(self) -> dict[str, Any]:
        return super().install() | {
            "register_fsdp_forward_method": fsdp2.register_fsdp_forward_method,
            "unsharded": Fsdp2Adapter().unsharded,
        }

    def torchs_fully_shard(self, module: Any, **options: Any) -> Any:
        if torch.initial_seed() == self._harness_seed:
            mesh, ignored = options.get("mesh") or self.default_mesh, options.get("ignored_params")
            self._make_draws_alike(_listed(module), mesh, set(ignored or ()))
        return _torchs_fully_shard(module, **options)

    def _make_draws_alike(self, modules: list[Any], mesh: DeviceMesh, ignored: set[Any]) -> None:
        """With no seed, each shard is a draw of its own: as good, but impossible to compare."""
        for parameter in (parameter for module in modules for parameter in module.parameters()):
            drawn = not (
                isinstance(parameter, DTensor) or parameter.is_meta or parameter in ignored
            )
            if drawn and (local := plain_local(parameter)) is not None and rounding_of(local):
                first = local.to(_device(mesh), copy=True).contiguous()
                dist.broadcast(first, group=mesh.get_all_groups()[-1], group_src=0)
                local.copy_(first)

    def fully_shard(
        self,
        module: Any,
        *,
        mp_policy: Any = None,
        grad_reduction: str | None = None,
        reproducible: Any = None,
        keep_gathered: Any = None,
        **options: Any,
    ) -> Any:
        """Options that FSDP2 lacks are spelled its way, or left out if they change no result."""
        fsdp.FSDPModule.no_sync = lambda model: Fsdp2Adapter().no_sync(model)  # type: ignore[attr-defined]
        if isinstance(mp_policy, fsdp_impl.MixedPrecision):
            mp_policy = self._torchs_policy(_listed(module), mp_policy)
        given = {k: v for k, v in (options | {"mp_policy": mp_policy}).items() if v is not None}
        self.torchs_fully_shard(module, **given)
        units = [inner for each in _listed(module) for inner in each.modules() if _is_unit(inner)]
        if grad_reduction == "sum" or self._summing.intersection(units):
            self._summing.update(units)
            for unit in units:
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
        return module

    def _torchs_policy(self, modules: list[Any], ours: fsdp_impl.MixedPrecision) -> Any:
        def cast_at_the_root(module: nn.Module, args: Any, kwargs: Any) -> Any:
            is_root = module in self.probe.models.roots and ours.cast_root_forward_inputs
            dtype = ours.param_dtype
            return cast_floats((args, kwargs), dtype) if is_root and dtype else None

        for module in modules:
            module.register_forward_pre_hook(cast_at_the_root, prepend=True, with_kwargs=True)
            if ours.buffer_dtype:
                for buffer in _own_buffers(module):
                    buffer.data = cast_floats(buffer, ours.buffer_dtype)
        return fsdp.MixedPrecisionPolicy(
            ours.param_dtype, ours.reduce_dtype, ours.output_dtype, ours.cast_forward_inputs
        )

    def load_weights(self, model: Any, source: Any, revision: str | None, mesh: DeviceMesh) -> None:
        open_weights(model, source, mesh, revision).load_into(model, _device(mesh))


def _own_buffers(module: nn.Module) -> list[Any]:
    inner = (b for child in module.children() if not _is_unit(child) for b in _own_buffers(child))
    return [*module.buffers(recurse=False), *inner]
