"""The harness's one definition of an engine: how it spells each of this package's functions.

A job's `Engine` trains through an adapter, a scoreboard case calls one directly, and
`check --script` puts one's methods in the place of the functions that a script calls.
"""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as helpers
from torch.utils.hooks import RemovableHandle

import fsdp_impl
from fsdp_impl._torch import fsdp2
from fsdp_impl.api.auto import choose_units
from fsdp_impl.harness._torch.training import BatchNorm
from fsdp_impl.harness.tensors import cast_floats, whole

# Attributes that `Fsdp2Adapter` gives a unit.
_SUMS, _CASTS_AS_ROOT = "_harness_sums", "_harness_casts_as_root"


def members(unit: Any) -> list[Any]:
    """The modules of what `fully_shard` is given."""
    return list(unit) if isinstance(unit, list | tuple) else [unit]


def is_unit(module: nn.Module) -> bool:
    return isinstance(module, fsdp.FSDPModule)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """Those that are not units yet."""
    return [m for m in model.modules() if isinstance(m, BatchNorm) and not is_unit(m)]


class Adapter:
    """The operations on a model that is not sharded. Subclasses override what sharding changes."""

    def fully_shard(self, module: Any, **options: Any) -> None:
        """Make a unit of a module, or of a list of them."""

    def auto_shard(
        self,
        model: Any,
        *,
        mesh: Any = None,
        policy: Any = None,
        master_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        """This package is asked which modules are units, since a policy casts at their borders."""
        for parameter in model.parameters():
            if master_dtype and parameter.requires_grad and parameter.is_floating_point():
                parameter.data = parameter.to(master_dtype)
        units, inner = choose_units(model, policy), dict(options)
        if isinstance(precision := options.get("mp_policy"), fsdp_impl.MixedPrecision):
            inner["mp_policy"] = replace(precision, output_dtype=None)
        for norm in batch_norms(model):
            self.fully_shard(norm, mesh=mesh, ignored_params=options.get("ignored_params"))
        for unit in (*units, model):
            if not is_unit(unit):
                self.fully_shard(unit, mesh=mesh, **(options if unit is model else inner))

    def auto_wrap_bn(self, module: Any, *, mesh: Any = None, single_rank_pg: bool = False) -> Any:
        """Make each BatchNorm a unit, which computes in its stored dtype."""
        for norm in batch_norms(module):
            ignored = set(norm.parameters()) if single_rank_pg else None
            self.fully_shard(norm, mesh=mesh, ignored_params=ignored)
        return module

    def data_parallel(self, model: Any, mesh: Any, mode: str) -> None:
        """Shard for the compiler, with summed gradients."""
        self.auto_shard(model, mesh=mesh, policy=nn.Sequential, grad_reduction="sum")

    def register_method(self, module: Any, method_name: str) -> None:
        """Have a method count as a forward."""

    def set_sync(self, model: Any, enabled: bool) -> None:
        """Say whether backwards reduce their gradients."""

    def set_all_reduce(self, model: Any, enabled: bool) -> None:
        """Say whether backwards reduce their gradients across replicas too."""

    def allow_unused(self, model: Any) -> None:
        """Say that ranks will use different parameters, to an engine that must be told."""

    def recover(self, model: Any) -> None:
        """Say that an exception was caught, to an engine that must be told."""

    @contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """A context in which backwards do not reduce their gradients."""
        self.set_sync(model, False)
        try:
            yield
        finally:
            self.set_sync(model, True)

    def unsharded(self, model: Any) -> AbstractContextManager[Any]:
        """A context in which every rank holds the whole weights."""
        return nullcontext()

    def clip(self, parameters: Iterable[Tensor], limit: float, order: float = 2.0) -> Tensor:
        """Clip the gradients by their global norm, and return that norm."""
        parameters = [p for p in parameters if p.numel()]  # torch has no infinity norm for these.
        return whole(nn.utils.clip_grad_norm_(parameters, limit, order))

    def shard_optimizer(self, optimizer: Any, **options: Any) -> Any:
        """Have an optimizer's own code run on whole tensors. Returns the optimizer."""
        return optimizer

    def stream_weights(self, model: Any, **options: Any) -> Generator[Any, None, None]:
        """Copies of the whole weights, by name."""
        return (pair for pair in copy.deepcopy(self.full_weights(model)).items())

    def save(self, path: Path, model: Any, optimizer: Any, **options: Any) -> None:
        """Write a checkpoint. `ignore_frozen_params` lets an engine leave those out."""
        torch.save((model.state_dict(), optimizer.state_dict()), path)

    def load(self, path: Path, model: Any, optimizer: Any, **options: Any) -> None:
        """Load what `save` wrote, with the same options."""
        weights, state = torch.load(path, map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    def optimizer_state(self, model: Any, optimizer: Any) -> Any:
        """The optimizer's state dict."""
        return copy.deepcopy(optimizer.state_dict())

    def load_optimizer_state(self, model: Any, optimizer: Any, state: Any) -> None:
        """Load what `optimizer_state` gave."""
        optimizer.load_state_dict(state)

    def full_weights(self, model: Any) -> Any:
        """The model's state dict, with whole tensors."""
        return model.state_dict()

    def load_full_weights(self, model: Any, state: Any) -> None:
        """Load a state dict of whole tensors."""
        model.load_state_dict(state)

    def pretrained(self, folder: Path, model: Any, mesh: Any) -> Any:
        """The Hugging Face model in `folder`, given the same `model` on the meta device."""
        return type(model).from_pretrained(folder).to(torch.get_default_device())


class _FullyShardAdapter(Adapter):
    """What this package and FSDP2 spell alike."""

    def set_sync(self, model: Any, enabled: bool) -> None:
        model.set_requires_gradient_sync(enabled)

    def set_all_reduce(self, model: Any, enabled: bool) -> None:
        model.set_requires_all_reduce(enabled)


class FsdpImplAdapter(_FullyShardAdapter):
    """This package, which has a function for nearly every operation."""

    fully_shard: Callable[..., Any] = staticmethod(fsdp_impl.fully_shard)
    auto_shard: Callable[..., Any] = staticmethod(fsdp_impl.auto_shard)
    auto_wrap_bn: Callable[..., Any] = staticmethod(fsdp_impl.auto_wrap_bn)
    data_parallel: Callable[..., Any] = staticmethod(fsdp_impl.data_parallel)
    register_method: Callable[..., Any] = staticmethod(fsdp_impl.register_fsdp_forward_method)
    unsharded: Callable[..., Any] = staticmethod(fsdp_impl.unsharded)
    clip: Callable[..., Any] = staticmethod(fsdp_impl.clip_grad_norm_)
    shard_optimizer: Callable[..., Any] = staticmethod(fsdp_impl.shard_optimizer)
    stream_weights: Callable[..., Any] = staticmethod(fsdp_impl.stream_weights)
    save: Callable[..., Any] = staticmethod(fsdp_impl.save_checkpoint)
    load: Callable[..., Any] = staticmethod(fsdp_impl.load_checkpoint)
    optimizer_state: Callable[..., Any] = staticmethod(fsdp_impl.optim_state_dict)
    load_optimizer_state: Callable[..., Any] = staticmethod(fsdp_impl.load_optim_state_dict)
    full_weights: Callable[..., Any] = staticmethod(fsdp_impl.full_state_dict)
    load_full_weights: Callable[..., Any] = staticmethod(fsdp_impl.load_full_state_dict)

    def no_sync(self, model: Any) -> Any:
        return model.no_sync()

    def pretrained(self, folder: Path, model: Any, mesh: Any) -> Any:
        fsdp_impl.auto_shard(model, mesh=mesh, weights=folder)
        return model


@dataclass(frozen=True)
class Fsdp2Adapter(_FullyShardAdapter):
    """FSDP2, with every documented option that helps it, where the installed torch has it."""

    reshard_after_forward: bool | None = None

    _FULL = helpers.StateDictOptions(full_state_dict=True)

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
        units = [m for each in members(module) for m in each.modules() if is_unit(m)]
        for unit in units:  # none of them is a root any more
            if _CASTS_AS_ROOT in vars(unit):
                vars(unit).pop(_CASTS_AS_ROOT).remove()
        if isinstance(mp_policy, fsdp_impl.MixedPrecision):
            mp_policy = _torchs_policy(members(module), mp_policy)
        options = {"reshard_after_forward": self.reshard_after_forward, **options}
        options["mp_policy"] = mp_policy
        self.torchs_fully_shard(module, **{k: v for k, v in options.items() if v is not None})
        if grad_reduction == "sum" or any(_SUMS in vars(unit) for unit in units):
            for unit in (*units, *members(module)):
                vars(unit)[_SUMS] = True
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
        return module

    def torchs_fully_shard(self, module: Any, **options: Any) -> Any:
        """With no option spelled anew."""
        return fsdp2.fully_shard(module, **options)

    def register_method(self, module: Any, method_name: str) -> None:
        fsdp2.register_fsdp_forward_method(module, method_name)

    def allow_unused(self, model: Any) -> None:
        if hasattr(model, "set_reduce_scatter_unused_params"):
            model.set_reduce_scatter_unused_params(True)

    def recover(self, model: Any) -> None:
        if hasattr(model, "reset_iter_state"):
            model.reset_iter_state()

    @contextmanager
    def unsharded(self, model: Any) -> Iterator[None]:
        units = list(filter(is_unit, model.modules()))
        model.set_reshard_after_forward(False)
        for unit in units:
            unit.unshard()
        yield
        model.set_reshard_after_forward(True)
        for unit in units:
            unit.reshard()

    def save(self, path: Path, model: Any, optimizer: Any, **options: Any) -> None:
        settings = helpers.StateDictOptions(**options)
        weights, state = helpers.get_state_dict(model, optimizer, options=settings)
        # By default each buffer would come from whichever rank has least to write.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save({"model": weights, "optim": state}, checkpoint_id=path, planner=planner)

    def load(self, path: Path, model: Any, optimizer: Any, **options: Any) -> None:
        settings = helpers.StateDictOptions(**options, strict=not options)
        weights, state = helpers.get_state_dict(model, optimizer, options=settings)
        dcp.load({"model": weights, "optim": state}, checkpoint_id=path)
        helpers.set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=state, options=settings
        )

    def optimizer_state(self, model: Any, optimizer: Any) -> Any:
        return copy.deepcopy(helpers.get_optimizer_state_dict(model, optimizer))

    def load_optimizer_state(self, model: Any, optimizer: Any, state: Any) -> None:
        helpers.set_optimizer_state_dict(model, optimizer, state)

    def full_weights(self, model: Any) -> Any:
        return helpers.get_model_state_dict(model, options=self._FULL)

    def load_full_weights(self, model: Any, state: Any) -> None:
        helpers.set_model_state_dict(model, state, options=self._FULL)

    def pretrained(self, folder: Path, model: Any, mesh: Any) -> Any:
        from safetensors.torch import load_file

        for module in (*model.model.layers, model):
            fsdp2.fully_shard(module, mesh=mesh)
        model.to_empty(device=torch.get_default_device())
        self.load_full_weights(model, load_file(folder / "model.safetensors"))
        return model


def _torchs_policy(modules: list[Any], ours: fsdp_impl.MixedPrecision) -> Any:
    """What torch's class cannot say is done to the modules."""
    for module in modules:
        if ours.param_dtype and ours.cast_root_forward_inputs:
            vars(module)[_CASTS_AS_ROOT] = cast_inputs_of(module, ours.param_dtype)
        if ours.buffer_dtype:
            for buffer in _own_buffers(module):
                buffer.data = cast_floats(buffer, ours.buffer_dtype)
    return fsdp.MixedPrecisionPolicy(
        ours.param_dtype, ours.reduce_dtype, ours.output_dtype, ours.cast_forward_inputs
    )


def cast_inputs_of(module: nn.Module, dtype: torch.dtype) -> RemovableHandle:
    hook = partial(_cast_inputs, dtype)
    return module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return cast_floats((args, kwargs), dtype)


def _own_buffers(module: nn.Module) -> list[Any]:
    inner = (b for child in module.children() if not is_unit(child) for b in _own_buffers(child))
    return [*module.buffers(recurse=False), *inner]
