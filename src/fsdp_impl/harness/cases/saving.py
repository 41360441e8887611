"""How one process, this engine and FSDP2 each save and load, in their documented ways."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import DeviceMesh

import fsdp_impl

_own: Any = fsdp_impl


class OneProcessSaving:
    def save(self, path: Path, model: Any, optimizer: Any) -> None:
        torch.save((model.state_dict(), optimizer.state_dict()), path)

    def load(self, path: Path, model: Any, optimizer: Any) -> None:
        weights, state = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    def optimizer_state(self, model: Any, optimizer: Any) -> Any:
        return copy.deepcopy(optimizer.state_dict())

    def load_optimizer_state(self, model: Any, optimizer: Any, state: Any) -> None:
        optimizer.load_state_dict(state)

    def full_weights(self, model: Any) -> Any:
        return model.state_dict()

    def load_full_weights(self, model: Any, state: Any) -> None:
        model.load_state_dict(state)

    def pretrained(self, folder: Path, build: Callable[[], Any], mesh: DeviceMesh | None) -> Any:
        """The Hugging Face model in `folder`; an engine starts from `build()` on meta."""
        return type(build()).from_pretrained(folder).to(torch.get_default_device())


class OwnSaving(OneProcessSaving):
    def save(self, path: Path, model: Any, optimizer: Any) -> None:
        _own.save_checkpoint(path, model, optimizer)

    def load(self, path: Path, model: Any, optimizer: Any) -> None:
        _own.load_checkpoint(path, model, optimizer)

    def optimizer_state(self, model: Any, optimizer: Any) -> Any:
        return _own.optim_state_dict(model, optimizer)

    def load_optimizer_state(self, model: Any, optimizer: Any, state: Any) -> None:
        _own.load_optim_state_dict(model, optimizer, state)

    def full_weights(self, model: Any) -> Any:
        return _own.full_state_dict(model)

    def load_full_weights(self, model: Any, state: Any) -> None:
        _own.load_full_state_dict(model, state)

    def pretrained(self, folder: Path, build: Callable[[], Any], mesh: DeviceMesh | None) -> Any:
        with torch.device("meta"):
            model = build()
        _own.auto_shard(model, mesh=mesh, weights=folder)
        return model


class TorchSaving(OneProcessSaving):
    _FULL = helpers.StateDictOptions(full_state_dict=True)

    def save(self, path: Path, model: Any, optimizer: Any) -> None:
        dcp.save(self._state(model, optimizer), checkpoint_id=path)

    def load(self, path: Path, model: Any, optimizer: Any) -> None:
        state = self._state(model, optimizer)
        dcp.load(state, checkpoint_id=path)
        helpers.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )

    def optimizer_state(self, model: Any, optimizer: Any) -> Any:
        return copy.deepcopy(helpers.get_optimizer_state_dict(model, optimizer))

    def load_optimizer_state(self, model: Any, optimizer: Any, state: Any) -> None:
        helpers.set_optimizer_state_dict(model, optimizer, state)

    def full_weights(self, model: Any) -> Any:
        return helpers.get_model_state_dict(model, options=self._FULL)

    def load_full_weights(self, model: Any, state: Any) -> None:
        helpers.set_model_state_dict(model, state, options=self._FULL)

    def pretrained(self, folder: Path, build: Callable[[], Any], mesh: DeviceMesh | None) -> Any:
        from safetensors.torch import load_file

        with torch.device("meta"):
            model = build()
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mesh=mesh)
        model.to_empty(device=torch.get_default_device())
        self.load_full_weights(model, load_file(folder / "model.safetensors"))
        return model

    @staticmethod
    def _state(model: Any, optimizer: Any) -> dict[str, Any]:
        weights, state = helpers.get_state_dict(model, optimizer)
        return {"model": weights, "optim": state}
