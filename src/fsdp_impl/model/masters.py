"""Master weights: shards that are stored in another dtype than the model computes in."""

import warnings
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl._torch.resting import set_local
from fsdp_impl.model.table import ParameterTable
from fsdp_impl.model.unit import Unit

# On a sharded parameter: the master's dtype, and the model's, which is None while it is frozen.
DTYPES = "_fsdp_impl_master"


def convert(model: nn.Module, dtype: torch.dtype) -> None:
    """Store the trainable shards of `model` in `dtype`, and the others once they are unfrozen."""
    for module in model.modules():
        table = internals.own_parameters(module)
        names = table.origins if isinstance(table, ParameterTable) else ()
        params = [param for name, param in stored_parameters(module).items() if name in names]
        for param in filter(Tensor.is_floating_point, params):
            vars(param)[DTYPES] = dtype, model_dtype(param) if param.requires_grad else None
            if param.requires_grad and param.dtype != dtype:
                _store_as_master(param)
        if params:
            module.register_state_dict_pre_hook(_before_saving_or_loading)
            module.register_load_state_dict_pre_hook(_before_saving_or_loading)
            module.register_load_state_dict_post_hook(_after_loading)


def restore(params: Iterable[Any], *, only_unfrozen: bool) -> bool:
    """Give a master to each trainable shard that should have one. True if any lacked it.

    One that the user has cast stays so until it is trained, since that may be for an export.
    """
    with internals.without_subclass_functions():
        lacking = [
            param
            for param in params
            if param is not None
            and param.requires_grad
            and (dtypes := vars(param).get(DTYPES))
            and param.dtype.itemsize < dtypes[0].itemsize
            and not (only_unfrozen and dtypes[1])
        ]
    for param in lacking:
        _store_as_master(param)
    return bool(lacking)


def _before_saving_or_loading(module: nn.Module, *_: Any) -> None:
    restore(stored_parameters(module).values(), only_unfrozen=True)


def _after_loading(module: nn.Module, _: Any) -> None:
    """`assign=True` gives a parameter the dtype of what was loaded."""
    restore(stored_parameters(module).values(), only_unfrozen=False)


def _store_as_master(param: Tensor) -> None:
    """The parameter stays the same object, with its ties, attributes and hooks."""
    with internals.without_subclass_functions(), internals.bookkeeping():
        dtype, before = vars(param)[DTYPES][0], model_dtype(param)
        old, spec, grad = internals.local_of(param).detach(), internals.spec_of(param), param.grad
        local = old.to(dtype)
        new = internals.as_dtensor(local, spec.mesh, spec.placements, spec.shape)
        param.grad = None
        internals.set_data(param, new)
        set_local(param, local, internals.spec_of(new))
        param.grad = None if grad is None else grad.to(param.grad_dtype or dtype)
        vars(param)[DTYPES] = dtype, before


def model_dtype(param: Any) -> torch.dtype:
    """The dtype that a forward sees if no policy names one. A later cast of the model wins."""
    master, before = vars(param).get(DTYPES, (None, None))
    return before if before and param.dtype == master else param.dtype


def note_first_step(root: Unit, params: Iterable[Any]) -> None:
    """A model's first optimizer step shows that its `ShardedParam`s are trained as they are."""
    stepped_roots.add(root)
    mixed = (each for each in params if each.unit.precision.param_dtype)
    warn_of_half_precision(((each.name, each.dtensor) for each in mixed), "an mp_policy")


def warn_of_half_precision(params: Iterable[tuple[str, Tensor]], under: str) -> None:
    """Whoever asks for mixed precision expects updates that rounding does not swallow."""
    halves = (torch.float16, torch.bfloat16)
    for name, param in params:
        if param.requires_grad and vars(param).get(DTYPES, [param.dtype])[0] in halves:
            warnings.warn(
                f"{name} is trained under {under}, but is stored in {param.dtype}, where small "
                "updates are rounded away. Give auto_shard master_dtype=torch.float32, or load "
                "the model in float32.",
                stacklevel=2,
            )
            return


stepped_roots: WeakSet[Unit] = WeakSet()  # those that `note_first_step` has seen
