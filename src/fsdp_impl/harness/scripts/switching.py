"""Gives torch's `fully_shard`, and this package's functions, the meaning that a run asks for."""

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
from fsdp_impl._torch import patches
from fsdp_impl.harness._torch.scripts import plain_local
from fsdp_impl.harness.adapters import Adapter, Fsdp2Adapter, batch_norms, members
from fsdp_impl.harness.scripts import reference
from fsdp_impl.harness.scripts.messages import FSDP2, FSDP_IMPL, REFERENCE, RunRequest
from fsdp_impl.harness.scripts.probe import Probe
from fsdp_impl.harness.tensors import rounding_of, whole
from fsdp_impl.pretrained.loading import open_weights


def switch(request: RunRequest, probe: Probe) -> None:
    """For the rest of the process. Comes before the probe is installed, which wraps it."""
    torchs: Callable[..., Any]
    if request.engine in (REFERENCE, FSDP2):
        adapter = (_Reference if request.engine == REFERENCE else _Fsdp2)(request, probe)
        functions, torchs = _stand_ins(adapter), adapter.torchs_fully_shard
    else:
        fsdp_impl.install()
        functions, torchs = {}, fsdp_impl.fully_shard
    # As the engine under judgement, FSDP2 makes its own draws on the CPU, where they are wrong.
    own_draws = request.engine == request.judged == FSDP2 and request.device == "cpu"
    draws_wholes = request.engine != FSDP_IMPL and not own_draws

    def chosen(name: str) -> Any:
        return functions.get(name) or getattr(fsdp_impl, name)

    def shard_optimizer(optimizer: Any, **options: Any) -> Any:
        probe.owners_keep_state = True
        return of_the_engine(optimizer, **options)

    def install(**options: Any) -> None:
        probe.facts.asks_for_memory |= bool(options.get("keep_gathered"))
        engines_install(**options)

    of_the_engine, engines_install = chosen("shard_optimizer"), chosen("install")
    for name in ("fully_shard", "auto_shard", "data_parallel", "auto_wrap_bn"):
        functions[name] = _watched(chosen(name), probe, draws_wholes)
    functions["clip_grad_norm_"] = probe.watching_clips(chosen("clip_grad_norm_"))
    functions |= {"shard_optimizer": shard_optimizer, "install": install}
    patches.redirect("fully_shard", _watched(torchs, probe, draws_wholes))
    for name, function in functions.items():
        _rebind(name, function)


def _rebind(name: str, function: Any) -> None:
    """In the package, in the function's own module, and in the integrations that import it."""
    old = getattr(fsdp_impl, name)
    setattr(fsdp_impl, name, function)
    for path, module in list(sys.modules.items()):
        ours = path == old.__module__ or path.startswith("fsdp_impl.integrations.")
        if ours and vars(module).get(name) is old:
            setattr(module, name, function)


def _watched(shard: Callable[..., Any], probe: Probe, draws_wholes: bool) -> Callable[..., Any]:
    @functools.wraps(shard)
    def watched(*args: Any, **options: Any) -> Any:
        target: Any = args[0] if args else options.get("module", options.get("model"))
        modules = [module for module in members(target) if isinstance(module, nn.Module)]
        if options.get("ignored_params") is not None:  # it may be a generator
            options["ignored_params"] = set(options["ignored_params"])
        left_alone = list(options.get("ignored_params") or ())
        if options.get("single_rank_pg"):
            left_alone = [p for norm in batch_norms(target) for p in norm.parameters()]
        probe.facts.asks_for_memory |= bool(options.get("keep_gathered"))
        if draws_wholes:
            probe.starts.draw_wholes()
        with probe.sharding(modules, options.get("mp_policy"), left_alone):
            return shard(*args, **options)

    return watched


def _device(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    cards = torch.get_device_module(mesh.device_type)
    return torch.device(mesh.device_type, cards.current_device())


@functools.cache
def _default_mesh(device: str) -> DeviceMesh:
    return init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))


def _stand_ins(adapter: "_Reference | _Fsdp2") -> dict[str, Any]:
    """What replaces each of this package's functions."""

    def auto_shard(model: Any, *, weights: Any = None, revision: Any = None, **options: Any) -> Any:
        adapter.auto_shard(model, **options)
        if weights is not None:
            mesh = options.get("mesh") or _default_mesh(adapter.device)
            adapter.load_weights(model, weights, revision, mesh)
        return model

    def data_parallel(
        model: Any, mesh: Any, mode: Any = None, mp_policy: Any = None, shard_dim: int = 0
    ) -> Any:
        return adapter.fully_shard(model, mesh=mesh, mp_policy=mp_policy, grad_reduction="sum")

    def clip_grad_norm_(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameter for parameter in parameters if parameter.numel()]
        norm = whole(nn.utils.clip_grad_norm_(parameters, *args, **kwargs))
        return norm.to(torch.promote_types(norm.dtype, torch.float32))

    vars(fsdp_impl)["FSDPModule"] = fsdp.FSDPModule  # for `isinstance`
    return {
        "fully_shard": adapter.fully_shard,
        "auto_shard": auto_shard,
        "auto_wrap_bn": adapter.auto_wrap_bn,
        "data_parallel": data_parallel,
        "clip_grad_norm_": clip_grad_norm_,
        "shard_optimizer": adapter.shard_optimizer,
        "register_fsdp_forward_method": adapter.register_method,
        "unsharded": adapter.unsharded,
        "install": lambda **options: None,
    }


class _Reference(Adapter):
    """Making one changes autograd for the rest of the process."""

    register_method: Callable[..., Any] = staticmethod(reference.register_fsdp_forward_method)
    unsharded: Callable[..., Any] = staticmethod(reference.unsharded)

    def __init__(self, request: RunRequest, probe: Probe) -> None:
        self.device, self.probe = request.device, probe
        reference.Reducer(control=request.control is not None).install()
        reference.tell_whereabouts()
        patches.redirect("register_fsdp_forward_method", self.register_method)
        patches.redirect("share_comm_ctx", lambda modules: None)
        probe.before_first_use = self._join_draws

    def fully_shard(self, module: Any, *, mesh: Any = None, **options: Any) -> Any:
        mesh = mesh or _default_mesh(self.device)
        reference.fully_shard(members(module), mesh, _device(mesh), **options)
        return module

    torchs_fully_shard = fully_shard

    def auto_shard(self, model: Any, **options: Any) -> None:
        """It chooses the mesh, so a script may ask a parameter which that is."""
        super().auto_shard(model, **options)
        self._tell_mesh(model, options.get("mesh") or _default_mesh(self.device))

    def load_weights(self, model: Any, source: Any, revision: str | None, mesh: DeviceMesh) -> None:
        reference.load_weights(model, source, revision, _device(mesh))
        self._tell_mesh(model, mesh)  # parameters that were on the meta device are new

    def _tell_mesh(self, model: Any, mesh: DeviceMesh) -> None:
        for parameter in model.parameters():
            if not isinstance(parameter, DTensor):
                parameter.device_mesh = mesh

    def _join_draws(self, model: nn.Module) -> None:
        if reference.join_draws(model):
            note = (
                "Ranks have different seeds, and gave a model different weights after sharding it. "
                "The reference takes each shard from its own rank, as sharding does."
            )
            self.probe.facts.notes[note] = None


class _Fsdp2(Fsdp2Adapter):
    def __init__(self, request: RunRequest, probe: Probe) -> None:
        self.device, self._harness_seed = request.device, torch.initial_seed()
        self._facts, self._judged = probe.facts, request.judged == FSDP2

    def fully_shard(self, module: Any, **options: Any) -> Any:
        fsdp.FSDPModule.no_sync = lambda model: self.no_sync(model)  # type: ignore[attr-defined]
        return super().fully_shard(module, **options)

    def torchs_fully_shard(self, module: Any, **options: Any) -> Any:
        mesh = options.get("mesh") or _default_mesh(self.device)
        seeded = torch.initial_seed() != self._harness_seed
        if not (seeded and self._judged) and reference.seeds_differ(mesh):
            self._make_draws_alike(members(module), mesh, set(options.get("ignored_params") or ()))
        return super().torchs_fully_shard(module, **options)

    def _make_draws_alike(self, modules: list[Any], mesh: DeviceMesh, ignored: set[Any]) -> None:
        """With unlike seeds, each shard is a draw of its own: as good, but not comparable."""
        for parameter in (parameter for module in modules for parameter in module.parameters()):
            drawn = not (
                isinstance(parameter, DTensor) or parameter.is_meta or parameter in ignored
            )
            if drawn and (local := plain_local(parameter)) is not None and rounding_of(local):
                first = local.to(_device(mesh), copy=True).contiguous()
                dist.broadcast(first, group=mesh.get_all_groups()[-1], group_src=0)
                if torch.initial_seed() != self._harness_seed:
                    self._facts.redrawn |= not torch.equal(first.to(local.device), local)
                local.copy_(first)

    def load_weights(self, model: Any, source: Any, revision: str | None, mesh: DeviceMesh) -> None:
        open_weights(model, source, mesh, revision).load_into(model, _device(mesh))
