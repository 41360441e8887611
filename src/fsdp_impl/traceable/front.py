"""`data_parallel`: check the request, place every parameter, and hook the model's boundary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import tracing
from fsdp_impl.agreement import agree, describe, start_from_first_rank
from fsdp_impl.errors import FSDPError
from fsdp_impl.mesh import DataMesh, check_mesh
from fsdp_impl.precision import MixedPrecision, cast_floats, resolve
from fsdp_impl.traceable import placing
from fsdp_impl.traceable.gather import Route
from fsdp_impl.traceable.guards import Guard
from fsdp_impl.traceable.reading import gather_on_read, routes_of

Model = TypeVar("Model", bound=nn.Module)

_MESH_DIMS = {"replicate": (1, 2), "fully_shard": (1,), "hybrid_shard": (2,)}
_BOUNDARY = "_data_parallel_boundary"
# Parameters already replaced, so that a tie survives being met in two calls.
_replaced = WeakIdKeyDictionary()


def data_parallel(
    model: Model,
    mesh: DeviceMesh,
    mode: Literal["replicate", "fully_shard", "hybrid_shard"] = "fully_shard",
    mp_policy: MixedPrecision | MixedPrecisionPolicy | None = None,
    shard_dim: int = 0,
) -> Model:
    """Make `model` data parallel in place, in a form that `torch.compile` traces whole.

    A forward that reads a weight gathers it. Gradients are **summed** over the ranks, so divide the
    loss by the global number of tokens or samples.

    Args:
        model: Parameters that an earlier call placed keep what that call chose.
        mesh: The data-parallel ranks.
        mode: "replicate" keeps whole weights on every rank, "fully_shard" shards them over a 1-D
            mesh, and "hybrid_shard" replicates over the first dimension of a named 2-D mesh and
            shards over the second.
        mp_policy: The precision of computation and of the gradients' sum.
        shard_dim: The dimension to cut. Parameters that lack it are cut along dimension 0.

    Returns:
        `model`.
    """
    _check_request(model, mesh, mode, shard_dim)
    policy = resolve(mp_policy)
    sharded_dim = None if mode == "replicate" else shard_dim
    slots = _unplaced_slots(model)
    weights: dict[Tensor, _Slot] = {}
    for slot in slots:
        if slot.param not in _replaced:
            weights.setdefault(slot.param, slot)
    named = {slot.name: param for param, slot in weights.items()}
    buffers = dict(model.named_buffers())

    data_mesh, what = DataMesh.of(mesh), type(model).__name__
    problem = next(filter(None, (_objection(s, mesh, sharded_dim) for s in weights.values())), None)
    options = f"mode={mode!r}, shard_dim={shard_dim}, mp_policy={policy}"
    agree(data_mesh, what, [] if problem else [options, *describe(named)], problem=problem)
    values = {name: placing.local(tensor) for name, tensor in (named | buffers).items()}
    start_from_first_rank(values, mesh, what)

    guard = Guard(mesh, [slot.name for slot in weights.values()])
    for index, (param, slot) in enumerate(weights.items()):
        dim = placing.dim_to_shard(param, sharded_dim)
        # Normalisation kernels want weights in the dtype of the statistics, which bf16 would stall.
        cast = param.is_floating_point() and not internals.keeps_running_statistics(slot.module)
        route = Route(
            index,
            *placing.cut_and_replicas(param, mesh, dim),
            param_dtype=policy.param_dtype if cast else None,
            reduce_dtype=policy.reduce_dtype if cast else None,
            tensor_parallel=placing.tensor_parallel(param),
            guard=guard,
            # cuDNN repacks a recurrent layer's weights in place, which changes no value.
            watch_writes=not isinstance(slot.module, nn.RNNBase),
        )
        _replaced[param] = placing.at_rest(param, data_mesh, dim), route
    for slot in slots:
        resting, route = _replaced[slot.param]
        setattr(slot.module, slot.attribute, resting)
        gather_on_read(slot.module, {slot.attribute: route})
    _place_buffers(model, data_mesh.device, policy.buffer_dtype)
    _Boundary(policy, guard).install(model)
    return model


@dataclass(frozen=True)
class _Slot:
    """One attribute that holds a parameter. A tied weight has several."""

    name: str
    module: nn.Module
    attribute: str
    param: Tensor


def _unplaced_slots(model: nn.Module) -> list[_Slot]:
    return [
        _Slot(f"{prefix}.{attribute}".lstrip("."), module, attribute, param)
        for prefix, module in model.named_modules()
        for attribute, param in tracing.own_parameters(module).items()
        if param is not None and attribute not in routes_of(module)
    ]


def _check_request(model: nn.Module, mesh: DeviceMesh, mode: str, shard_dim: int) -> None:
    if not isinstance(model, nn.Module):
        raise FSDPError(f"data_parallel takes an nn.Module, not a {type(model).__name__}.")
    if mode not in _MESH_DIMS:
        raise FSDPError(f"mode must be one of {', '.join(map(repr, _MESH_DIMS))}, not {mode!r}.")
    check_mesh(mesh)
    if mesh.ndim not in _MESH_DIMS[mode]:
        raise FSDPError(
            f"mode={mode!r} does not fit a {mesh.ndim}-D mesh. Use 'fully_shard' on a 1-D mesh, "
            "and 'hybrid_shard' on a 2-D mesh of (replicate, shard)."
        )
    if not isinstance(shard_dim, int) or shard_dim < 0:
        raise FSDPError(f"shard_dim must be an integer from 0 up, not {shard_dim!r}.")
    if hasattr(model, _BOUNDARY):
        raise FSDPError(
            f"data_parallel was already applied to this {type(model).__name__}. "
            "Apply it once, after the last change to the model's parameters."
        )


def _objection(slot: _Slot, mesh: DeviceMesh, shard_dim: int | None) -> str | None:
    if isinstance(slot.module, nn.Embedding | nn.EmbeddingBag) and slot.module.max_norm is not None:
        return (
            f"max_norm makes the forward write to {slot.name!r}, and a write to a gathered copy is "
            "lost. Drop max_norm and renormalise the parameter after the optimizer's step."
        )
    return placing.objection(slot.name, slot.param, mesh, shard_dim)


def _place_buffers(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    placed: dict[Tensor, Tensor] = {}  # so that a shared buffer stays one tensor
    for module in model.modules():
        cast = not internals.keeps_running_statistics(module)
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer not in placed:
                placed[buffer] = buffer.to(
                    device=None if buffer.is_meta else device,
                    dtype=dtype if cast and buffer.is_floating_point() else None,
                )
            setattr(module, name, placed[buffer])


class _Boundary:
    """The hooks around the forward of the module that `data_parallel` was called on."""

    def __init__(self, policy: MixedPrecision, guard: Guard) -> None:
        self.policy, self.guard, self.is_root = policy, guard, True

    def install(self, model: nn.Module) -> None:
        for module in model.modules():
            if (inner := getattr(module, _BOUNDARY, None)) is not None:
                inner.is_root = False
        setattr(model, _BOUNDARY, self)
        model.register_forward_pre_hook(self.enter, prepend=True, with_kwargs=True)
        model.register_forward_hook(self.leave)

    def enter(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self.is_root:
            _refuse_late_parameters(model)
        policy = self.policy
        wanted = policy.cast_forward_inputs or (self.is_root and policy.cast_root_forward_inputs)
        if wanted and policy.param_dtype is not None:
            return cast_floats((args, kwargs), policy.param_dtype)
        return args, kwargs

    def leave(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.guard.end_forward()
        dtype = self.policy.output_dtype
        return output if dtype is None else cast_floats(output, dtype)


def _refuse_late_parameters(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        if type(param) is nn.Parameter and param.requires_grad:
            raise FSDPError(
                f"{name!r} was added after data_parallel, so its gradient would not be summed and "
                "the ranks would drift apart. Apply data_parallel last, or to the new module too."
            )
