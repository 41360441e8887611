"""`auto_wrap_bn`: BatchNorm layers as units that stay whole."""

from collections.abc import Iterable
from functools import partial
from typing import TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.versions import warn_if_untested
from fsdp_impl.api.shard import UnitDraft
from fsdp_impl.comm.handshake import agreeing
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.table import ParameterTable
from fsdp_impl.model.unit import unit_of
from fsdp_impl.optim.hooks import watch_optimizers
from fsdp_impl.precision import MixedPrecision
from fsdp_impl.runtime.set_up import set_up

M = TypeVar("M", bound=nn.Module)


def auto_wrap_bn(module: M, *, mesh: DeviceMesh | None = None, single_rank_pg: bool = False) -> M:
    """Make each BatchNorm in `module` a unit, in place. Call it before `fully_shard`.

    Such a unit is whole on every rank, is never gathered, and keeps its stored precision in a
    low-precision model. Its gradients are reduced, all layers' in one message. With
    `single_rank_pg` they are not, and the ranks' layers drift apart.
    """
    if not isinstance(module, nn.Module):
        raise FSDPError(f"auto_wrap_bn takes a module, not {type(module).__name__}.")
    warn_if_untested()
    wrap_batch_norms(module, DataMesh.of(mesh), "per_rank" if single_rank_pg else "whole", None)
    return module


def wrap_batch_norms(
    model: nn.Module, mesh: DataMesh, storage: str, ignored: Iterable[Tensor] | None
) -> None:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, internals.BatchNorm) and unit_of(layer) is None
    }
    with agreeing(mesh, type(model).__name__) as proposal:
        for name, layer in layers.items():
            if isinstance(internals.own_parameters(layer), ParameterTable):
                raise FSDPError(f"{name} is sharded already. Call auto_wrap_bn before fully_shard.")
        proposal.facts = [f"{name} is a BatchNorm" for name in layers]
    fields = {"precision": MixedPrecision(), "storage": storage}
    for layer in layers.values():
        set_up(mesh, type(layer).__name__, partial(UnitDraft, layer, mesh, fields, None, ignored))
    watch_optimizers()
