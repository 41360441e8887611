"""As much of FSDP2's private state as torch's own helpers and other libraries read."""

from types import SimpleNamespace
from typing import Any, NoReturn, cast

from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdp_impl.errors import FSDPError
from fsdp_impl.model.unit import Unit, unit_of
from fsdp_impl.precision import torch_policy


class _Absent(FSDPError, AttributeError):
    """`hasattr` still answers."""


class _StandIn:
    """It refuses the names that it lacks, also for writing, which would change nothing."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> NoReturn:
        raise _Absent(
            f"{name} belongs to the runtime of torch's FSDP2, but the module was sharded by "
            "fsdp_impl. Use the methods that help(fsdp_impl.FSDPModule) lists."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("comm_ctx", "_comm_ctx"):  # streams, which roots here always share
            self.__getattr__(name)
        vars(self)[name] = value


class FSDP2State(_StandIn):
    """What `_get_fsdp_state()` and `fully_shard.state` give for a module."""

    _state_ctx = SimpleNamespace(all_states=())

    def __init__(self, module: Any) -> None:
        group = _StandIn()  # torch 2.11 has just one
        super().__init__(
            _module=module, _comm_ctx=object(), _fsdp_param_groups=[group], _fsdp_param_group=group
        )

    @property
    def _mp_policy(self) -> MixedPrecisionPolicy:
        return torch_policy(cast(Unit, unit_of(self._module)).precision)

    def _root_post_backward_final_callback(self) -> None:
        """Pipeline stages called this before torch had `finalize_backward`."""
        cast(Any, self._module).finalize_backward()
