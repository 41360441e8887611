"""The whole idea: reading a weight is one differentiable change of placement.

    forward    Shard(dim)  --all-gather------>  Replicate()
    backward   Shard(dim)  <--reduce-scatter--  Partial("sum")

Along a mesh dimension where the weight rests as `Replicate()`, forward does nothing and backward
is an all-reduce. Nothing is divided: that is left to whoever knows the global batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.utils.checkpoint import checkpoint

from fsdp_impl._torch import tracing
from fsdp_impl.traceable.guards import GATHERS, Guard

ROUTES = "_data_parallel_routes"


@dataclass(frozen=True)
class Cut:
    """`length` slices along `dim`, dealt to the `size` ranks of `group` as `torch.chunk` does."""

    dim: int
    length: int
    size: int
    group: str

    @property
    def chunk(self) -> int:
        """The slices that a rank has room for."""
        return -(-self.length // self.size)


@dataclass(frozen=True)
class TensorParallel:
    """What a gathered weight is still split over."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]


@dataclass(frozen=True)
class Route:
    """How one weight gets from its resting place to a forward, and its gradient back."""

    index: int
    cut: Cut | None
    replica_groups: tuple[str, ...]
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    tensor_parallel: TensorParallel | None
    guard: Guard
    watch_writes: bool

    @property
    def number(self) -> int:
        """What names the weight between ranks."""
        return self.guard.first + self.index


def routes_of(module: nn.Module) -> dict[str, Route]:
    """The routes of the module's own parameters, by attribute name."""
    return vars(module).get(ROUTES, {})


def gather(param: DTensor, route: Route) -> Tensor:
    """The weight that a forward computes with."""
    piece = param.to_local()
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        # Tells the compiler to keep the shard for backward, and gather again there.
        # torch 2.11 would not pass that on to operations inside an autograd function.
        whole = checkpoint(
            _join, piece.detach(), route, use_reentrant=False, preserve_rng_state=False
        )
    else:
        whole = _join(piece.detach(), route)
    whole = _ReduceInBackward.apply(piece, whole, route)
    split = route.tensor_parallel
    if split is None:
        return whole
    return DTensor.from_local(
        whole, split.mesh, split.placements, shape=param.shape, stride=param.stride()
    )


def _join(piece: Tensor, route: Route) -> Tensor:
    whole = piece if route.param_dtype is None else piece.to(route.param_dtype)
    if (cut := route.cut) is None:
        return whole.view_as(whole)
    if not torch.compiler.is_compiling():
        route.guard.agree(GATHERS, [route.number])
    padded = _pad(whole.movedim(cut.dim, 0), cut.chunk)
    gathered = tracing.all_gather(padded, cut.size, cut.group)
    return gathered[: cut.length].movedim(0, cut.dim).contiguous()


class _ReduceInBackward(torch.autograd.Function):
    """Makes `whole` a function of `piece`."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, whole: Tensor, route: Route) -> Tensor:
        ctx.route, ctx.shape, ctx.dtype = route, piece.shape, piece.dtype
        if route.watch_writes and not torch.compiler.is_compiling():
            is_copy = route.cut is not None or whole.dtype != piece.dtype
            return route.guard.watch(whole, route.index, is_copy=is_copy)
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        route: Route = ctx.route
        if not torch.compiler.is_compiling():
            route.guard.before_reduction(grad, route.index)
            grad = grad.to_dense()
        if route.reduce_dtype is not None:
            grad = grad.to(route.reduce_dtype)
        if (cut := route.cut) is not None:
            padded = _pad(grad.movedim(cut.dim, 0), cut.chunk * cut.size)
            grad = tracing.reduce_scatter(padded, cut.size, cut.group)
        for group in route.replica_groups:
            grad = tracing.all_reduce(grad, group)
        if cut is not None:
            grad = grad[: ctx.shape[cut.dim]].movedim(0, cut.dim)
        return grad.to(ctx.dtype).contiguous(), None, None


def _pad(rows: Tensor, count: int) -> Tensor:
    if rows.shape[0] == count:
        return rows
    return torch.cat([rows, rows.new_zeros(count - rows.shape[0], *rows.shape[1:])])
