"""Master weights: shards that are stored in another dtype than the model computes in."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl._torch.resting import reconnect_hooks
from fsdp_impl.model.table import ParameterTable
from fsdp_impl.model.unit import Unit

_DTYPES = "_fsdp_impl_master"  # on a sharded parameter: the master's dtype, and the model's


def convert(model: nn.Module, dtype: torch.dtype) -> None:
    """Store the trainable shards of `model` in `dtype`, one at a time."""
    for module in model.modules():
        table = internals.own_parameters(module)
        for name, param in stored_parameters(module).items():
            sharded = isinstance(table, ParameterTable) and name in table.origins
            if sharded and param.requires_grad and param.is_floating_point():
                _convert(param, dtype)


def _convert(param: Tensor, dtype: torch.dtype) -> None:
    """The parameter stays the same object, with its ties, attributes and hooks."""
    if param.dtype == dtype:
        return
    vars(param)[_DTYPES] = dtype, model_dtype(param)
    with internals.without_subclass_functions(), internals.bookkeeping():
        old, spec = internals.local_of(param).detach(), internals.spec_of(param)
        local = old.to(dtype)
        if type(old) is Tensor and old.is_cpu and old.is_pinned():
            local = local.pin_memory()
        new = internals.as_dtensor(local, spec.mesh, spec.placements, spec.shape).requires_grad_()
        new.__class__, new.__dict__ = type(param), vars(param)
        torch.utils.swap_tensors(param, new)
        reconnect_hooks(param)


def model_dtype(param: Any) -> torch.dtype:
    """The dtype that a forward sees if no policy names one. A later cast of the model wins."""
    master, before = vars(param).get(_DTYPES, (None, None))
    return before if param.dtype == master else param.dtype


def note_first_step(root: Unit, params: Iterable[Any]) -> None:
    """A model's first optimizer step shows that its `ShardedParam`s are trained as they are."""
    process.stepped_roots.add(root)
    mixed = (each for each in params if each.unit.precision.param_dtype)
    warn_of_half_precision(((each.name, each.dtensor) for each in mixed), "an mp_policy")


def warn_of_half_precision(params: Iterable[tuple[str, Tensor]], under: str) -> None:
    """Whoever asks for mixed precision expects updates that rounding does not swallow."""
    halves = (torch.float16, torch.bfloat16)
    for name, param in params:
        if param.requires_grad and param.dtype in halves:
            warnings.warn(
                f"{name} is trained under {under}, but is stored in {param.dtype}, where small "
                "updates are rounded away. Give auto_shard master_dtype=torch.float32, or load "
                "the model in float32.",
                stacklevel=2,
            )
            return
