"""What `load_state_dict` needs for sharded parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import reconnect_hooks
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.table import is_offloaded
from fsdp_impl.resting.tensor import put_to_rest
from fsdp_impl.resting.wholes import shard_like, whole_of
from fsdp_impl.resting.writes import assign_data

LOADED = "_fsdp_impl_loaded"  # on a parameter that `unsharded` shows, which keeps a load


def shard_loaded_tensors(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """A pre-hook. Of a whole tensor, each rank keeps its part of its own copy."""
    table, wants_assign = internals.own_parameters(module), metadata.get("assign_to_params_buffers")
    for name, param in table.items():
        if param is None or not isinstance(value := state.get(key := prefix + name), Tensor):
            continue
        if isinstance(table, dict) and param is not dict.get(table, name):
            vars(param)[LOADED], metadata["assign_to_params_buffers"] = True, False
            wants_assign = False
        if not isinstance(param, DTensor):
            continue
        spec = internals.spec_of(param)
        if isinstance(value, DTensor) and internals.spec_of(value) is spec and not wants_assign:
            continue  # as from this model's own `state_dict()`
        if value.shape != param.shape:
            continue  # torch reports it
        refuse_foreign_shard(key, value, param)
        if quantised.is_wrapped(param):
            if isinstance(value, DTensor) and not quantised.is_wrapped(value):
                value = whole_of(value)
            state[key] = put_to_rest(quantised.shard_like(value, param))
            continue
        if not isinstance(value, DTensor):
            device = None
            if param.is_meta and not value.is_meta:
                device = "cpu" if is_offloaded(module, name) else param.device_mesh.device_type
            value = state[key] = shard_like(value, param, device)
        if wants_assign:
            alike = (value.device_mesh, value.placements) == (param.device_mesh, param.placements)
            is_plain = type(internals.local_of(param)) is type(internals.local_of(value)) is Tensor
            state[key] = _take_over(param, value) if alike and is_plain else put_to_rest(value)


def refuse_foreign_shard(name: str, value: Any, param: DTensor) -> None:
    """A pickled DTensor's mesh remembers the place of the rank that saved it."""
    if not isinstance(value, DTensor) or value.device_mesh is param.device_mesh:
        return
    if value.device_mesh.shape != param.device_mesh.shape:
        return
    theirs, ours = (each.device_mesh.get_coordinate() or () for each in (value, param))
    for place, saved, here in zip(value.placements, theirs, ours, strict=False):
        if saved != here and not place.is_replicate():
            raise FSDPError(
                f"{name} was loaded from a file that holds another rank's shard of it: "
                "torch.save(x.state_dict()) writes only the shards of the rank that calls it. Use "
                "fsdp_impl.save_checkpoint, or save fsdp_impl.full_state_dict(model)."
            )


def _take_over(param: DTensor, value: DTensor) -> DTensor:
    """Give `param` the memory of `value`. A new parameter for each of its names would untie it."""
    with internals.without_subclass_functions():
        if param.device == value.device:
            assign_data(param, value)
        else:
            new = internals.wrap(internals.local_of(value).detach(), internals.spec_of(value))
            new.requires_grad_(param.requires_grad)
            new.__class__, new.__dict__ = type(param), vars(param)
            torch.utils.swap_tensors(param, new)
            reconnect_hooks(param)
        param.grad = None
    return param
