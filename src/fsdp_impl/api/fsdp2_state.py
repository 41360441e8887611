"""FSDP2's private state, as far as torch's helpers and other libraries use it, with true values.

Transformer Engine, axolotl, verl and NeMo Automodel use these names. torch's memory tracker uses
more, which `mem_tracker.py` answers for it alone.
"""

import sys
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn, cast

from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import fsdp2
from fsdp_impl._torch.fsdp2 import TrainingState
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.api.mem_tracker import is_set_by_tracker, read_by_tracker
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.index import walk
from fsdp_impl.model.unit import Unit, unit_of
from fsdp_impl.precision import torch_policy
from fsdp_impl.runtime.records import Phase
from fsdp_impl.runtime.roots import passes_of


class _Absent(FSDPError, AttributeError):
    """`hasattr` still answers."""


def _refuse(name: str) -> NoReturn:
    raise _Absent(
        f"{name} belongs to the runtime of torch's FSDP2, but the module was sharded by "
        "fsdp_impl. Use the methods that help(fsdp_impl.FSDPModule) lists."
    )


def _option(name: str) -> Any:
    """A flag of the unit, which can be set too."""
    return property(
        lambda self: getattr(self._unit, name),
        lambda self, value: setattr(self._unit, name, bool(value)),
    )


class _StandIn:
    """It refuses the names that it lacks, also for writing, which would change nothing."""

    def __init__(self, module: nn.Module) -> None:
        vars(self)["_module"] = module

    def __getattr__(self, name: str) -> Any:
        return read_by_tracker(sys._getframe(1)) or _refuse(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("comm_ctx", "_comm_ctx"):  # streams, which roots here always share
            vars(self)[name] = value
        elif getattr(getattr(type(self), name, None), "fset", None):
            super().__setattr__(name, value)
        elif not is_set_by_tracker(sys._getframe(1), value):
            _refuse(name)

    @property
    def _unit(self) -> Unit:
        return cast(Unit, unit_of(self._module))

    @property
    def _is_root(self) -> bool | None:
        """None until the model has run."""
        return self._unit.parent is None if passes_of(self._unit) else None

    @property
    def _is_to_reshard(self) -> bool:
        choice = self._unit.reshard_after_forward
        return not self._is_root if choice is None else bool(choice)

    @property
    def _training_state(self) -> TrainingState:
        """That of the whole model, since any unit may be gathered ahead of its turn."""
        if (passes := passes_of(self._unit)) is None:
            return TrainingState.IDLE
        if passes.phase is Phase.FORWARD:
            return TrainingState.FORWARD
        is_backward = passes.phase is Phase.BACKWARD
        return TrainingState.PRE_BACKWARD if is_backward else TrainingState.IDLE

    @_training_state.setter
    def _training_state(self, value: TrainingState) -> None:
        if value is not self._training_state:
            _refuse("_training_state")


class _Group(_StandIn):
    """For an `FSDPParamGroup`."""

    reshard_after_backward = _option("reshard_after_backward")
    reduce_grads = _option("sync_gradients")
    all_reduce_grads = _option("sync_replicas")
    mp_policy = property(lambda self: torch_policy(self._unit.precision))
    mesh_info = property(lambda self: fsdp2.mesh_info(self._unit.mesh.device_mesh))

    @property
    def _reshard_after_forward(self) -> bool:
        """An all-gather extension that is told so sends only what a forward needs.

        So it must not be, where the engine may keep that copy for the backward.
        """
        unit, passes = self._unit, passes_of(self._unit)
        if passes and (
            unit.reshard_after_forward is None or passes.structure.options.keep_gathered
        ):
            parts = passes.structure.parts_of.get(unit, ())
            return self._is_to_reshard and not any(part.bucket.extended for part in parts)
        return self._is_to_reshard

    @property
    def post_forward_mesh_info(self) -> Any:
        """A group size would need a mesh of its own, which takes every rank."""
        if type(self._unit.reshard_after_forward) is int:
            _refuse("post_forward_mesh_info")
        return self.mesh_info if self._is_to_reshard else None

    @post_forward_mesh_info.setter
    def post_forward_mesh_info(self, value: Any) -> None:
        if value not in (None, self.mesh_info):
            _refuse("post_forward_mesh_info")
        self._unit.reshard_after_forward = value is not None


class FSDP2State(_StandIn, fsdp2.FSDPState):
    """What `_get_fsdp_state()`, `fully_shard.state` and torch's registry give for a module."""

    # Callers end the backward of each of these. The final callback, which follows, does it here.
    _state_ctx = SimpleNamespace(all_states=())
    _modules = property(lambda self: tuple(self._unit.modules))
    _device = property(lambda self: self._unit.mesh.device)
    _mp_policy = _Group.mp_policy

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"_module": module, "_comm_ctx": object()})

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A copy of the model is registered too."""
        self.__dict__.update(attributes)
        fsdp2.register_state(self._module, self)

    @cached_property
    def _fsdp_param_groups(self) -> Any:
        own = (module for _, module, inner in walk(self._unit.modules) if inner is None)
        params = (param for module in own for param in stored_parameters(module).values())
        return [_Group(self._module)] if any(isinstance(p, DTensor) for p in params) else []

    @property
    def _fsdp_param_group(self) -> Any:
        return next(iter(self._fsdp_param_groups), None)

    @property
    def _auto_reshard_after_forward(self) -> Any:
        return self._unit.reshard_after_forward is None

    @_auto_reshard_after_forward.setter
    def _auto_reshard_after_forward(self, value: bool) -> None:
        if bool(value) != self._auto_reshard_after_forward:
            self._unit.reshard_after_forward = None if value else self._is_to_reshard

    def _lazy_init(self) -> None:
        """The first forward does all that."""

    def _root_post_backward_final_callback(self, *_: Any) -> None:
        """Pipeline stages called this before torch had `finalize_backward`."""
        cast(Any, self._module).finalize_backward()
