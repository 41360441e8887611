"""How plain torch, this package and FSDP2 each spell an operation, in their documented ways.

An `Engine` trains a job through an adapter, and a scoreboard case calls one directly.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as helpers

import fsdp_impl
from fsdp_impl._torch import fsdp2
from fsdp_impl.harness.tensors import whole


class Adapter:
    """The operations on a model that is not sharded. Subclasses override what sharding changes."""

    def fully_shard(self, module: Any, **options: Any) -> None:
        """Make a unit of a module, or of a list of them."""

    def register_method(self, model: Any, name: str) -> None:
        """Have the method `name` count as a forward."""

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

    def save(self, path: Path, model: Any, optimizer: Any) -> None:
        """Write a checkpoint."""
        torch.save((model.state_dict(), optimizer.state_dict()), path)

    def load(self, path: Path, model: Any, optimizer: Any) -> None:
        """Load what `save` wrote."""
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
    register_method: Callable[..., Any] = staticmethod(fsdp_impl.register_fsdp_forward_method)
    unsharded: Callable[..., Any] = staticmethod(fsdp_impl.unsharded)
    clip: Callable[..., Any] = staticmethod(fsdp_impl.clip_grad_norm_)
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

    def fully_shard(self, module: Any, **options: Any) -> None:
        options.setdefault("reshard_after_forward", self.reshard_after_forward)
        fsdp2.fully_shard(module, **options)

    def register_method(self, model: Any, name: str) -> None:
        fsdp2.register_fsdp_forward_method(model, name)

    def allow_unused(self, model: Any) -> None:
        if hasattr(model, "set_reduce_scatter_unused_params"):
            model.set_reduce_scatter_unused_params(True)

    def recover(self, model: Any) -> None:
        if hasattr(model, "reset_iter_state"):
            model.reset_iter_state()

    @contextmanager
    def unsharded(self, model: Any) -> Iterator[None]:
        units = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
        model.set_reshard_after_forward(False)
        for unit in units:
            unit.unshard()
        yield
        model.set_reshard_after_forward(True)
        for unit in units:
            unit.reshard()

    def save(self, path: Path, model: Any, optimizer: Any) -> None:
        weights, state = helpers.get_state_dict(model, optimizer)
        # By default each buffer would come from whichever rank has least to write.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save({"model": weights, "optim": state}, checkpoint_id=path, planner=planner)

    def load(self, path: Path, model: Any, optimizer: Any) -> None:
        weights, state = helpers.get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optim": state}, checkpoint_id=path)
        helpers.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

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
