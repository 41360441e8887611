"""`auto_wrap_bn`: BatchNorm layers as units that stay whole."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl._torch import engine as internals
from fsdp_impl.api.shard import make_unit
from fsdp_impl.comm.agreement import agree
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.table import ParameterTable
from fsdp_impl.model.unit import unit_of
from fsdp_impl.precision import MixedPrecision

M = TypeVar("M", bound=nn.Module)


def auto_wrap_bn(module: M, *, mesh: DeviceMesh | None = None, single_rank_pg: bool = False) -> M:
    """Make each BatchNorm in `module` a unit, in place. Call it before `fully_shard`.

    Such a unit is whole on every rank, is never gathered, and keeps its stored precision in a
    low-precision model. Its gradients are reduced, all layers' in one message. With
    `single_rank_pg` they are not, and the ranks' layers drift apart.
    """
    if not isinstance(module, nn.Module):
        raise FSDPError(f"auto_wrap_bn takes a module, not {type(module).__name__}.")
    wrap_batch_norms(module, DataMesh.of(mesh), "local" if single_rank_pg else "whole", None)
    return module


def wrap_batch_norms(
    model: nn.Module, mesh: DataMesh, storage: str, ignored: Iterable[Tensor] | None
) -> None:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, internals.BatchNorm) and unit_of(layer) is None
    }
    late = [n for n, m in layers.items() if isinstance(internals.own_parameters(m), ParameterTable)]
    problem = (
        f"{late[0]} is sharded already. Call auto_wrap_bn before fully_shard." if late else None
    )
    agree(
        mesh, type(model).__name__, [f"{name} is a BatchNorm" for name in layers], problem=problem
    )
    for layer in layers.values():
        fields = {"precision": MixedPrecision(), "storage": storage}
        make_unit(layer, mesh, lambda _, fields=fields: fields, None, ignored)
