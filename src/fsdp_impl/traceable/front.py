"""`data_parallel`: check the request, shard every parameter, and give each a route back."""

from functools import partial
from typing import Any, Literal, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Shard

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import patches, tracing
from fsdp_impl._torch.versions import warn_if_untested
from fsdp_impl.comm.mesh import DataMesh, check_mesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.loading import shard_loaded_tensors
from fsdp_impl.model.sharding import SUCCESSOR, Sharding
from fsdp_impl.model.unit import Unit
from fsdp_impl.optim.hooks import watch_optimizers
from fsdp_impl.precision import MixedPrecision, may_be_cast, reduce_dtype, resolve
from fsdp_impl.resting.tensor import Resting, put_to_rest
from fsdp_impl.runtime.set_up import Draft, Site, bridge_precision, set_up
from fsdp_impl.traceable.boundary import Boundary, boundary_of
from fsdp_impl.traceable.gather import Cut, Route, TensorParallel, routes_of
from fsdp_impl.traceable.guards import Guard
from fsdp_impl.traceable.reading import gather_in_calls, gather_on_read

Model = TypeVar("Model", bound=nn.Module)

_MESH_DIMS = {"replicate": (1, 2), "fully_shard": (1,), "hybrid_shard": (2,)}
# On a replaced parameter, beside its successor, so that a tie survives being met in two calls.
_ROUTE = "_fsdp_impl_route"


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
    warn_if_untested()
    check_mesh(mesh)
    data_mesh = DataMesh.of(mesh)
    draft = partial(_DataParallelDraft, model, data_mesh, mode, mp_policy, shard_dim)
    set_up(data_mesh, type(model).__name__, draft)
    watch_optimizers()
    return model


class _DataParallelDraft(Draft):
    """The draft of one `data_parallel` call, which takes every parameter that has no route yet."""

    def __init__(self, model: Any, mesh: DataMesh, mode: str, policy: Any, shard_dim: int) -> None:
        _check_request(model, mesh.device_mesh, mode, shard_dim)
        storage: Literal["whole", "sharded"] = "whole" if mode == "replicate" else "sharded"
        unit = Unit([model], mesh, resolve(policy), storage=storage)
        prefixes = {module: f"{name}.".lstrip(".") for name, module in model.named_modules()}
        options = f"mode is {mode}, shard_dim {shard_dim}, {unit.precision}"
        super().__init__(unit, prefixes, [options])
        self.params = [
            site
            for site in self.params
            if site.attribute not in routes_of(site.module) or not isinstance(site.tensor, DTensor)
        ]
        for site in self.params:
            if _ROUTE not in vars(site.tensor) and id(site.tensor) not in self.shardings:
                self.shardings[id(site.tensor)] = _sharding_of(site, unit, shard_dim)

    def _install(self) -> None:
        unit, names = self.unit, [sharding.name for sharding in self.shardings.values()]
        guard = Guard(unit.mesh, names, sharded=unit.storage == "sharded" and bool(names))
        numbers = {key: number for number, key in enumerate(self.shardings)}
        for site in self.params:
            key, old = id(site.tensor), vars(site.tensor)
            if _ROUTE not in old:
                old[_ROUTE] = _route(numbers[key], site, self.shardings[key], unit, guard)
            setattr(site.module, site.attribute, put_to_rest(old[SUCCESSOR][1]))
            gather_on_read(site.module, site.attribute, old[_ROUTE])
        patches.introduce_tensor_class(Resting)
        for module in dict.fromkeys(site.module for site in self.params):
            module.register_load_state_dict_pre_hook(shard_loaded_tensors)
            if unit.precision.param_dtype is not None:
                bridge_precision(module, unit.precision.param_dtype)
        gather_in_calls(unit.modules[0])
        Boundary(unit.precision, guard).install(unit.modules[0])


def _check_request(model: nn.Module, mesh: DeviceMesh, mode: str, shard_dim: int) -> None:
    if not isinstance(model, nn.Module):
        raise FSDPError(f"data_parallel takes an nn.Module, not a {type(model).__name__}.")
    if mode not in tuple(_MESH_DIMS):
        raise FSDPError(f"mode must be one of {', '.join(map(repr, _MESH_DIMS))}, not {mode!r}.")
    if mesh.ndim not in _MESH_DIMS[mode]:
        raise FSDPError(
            f"mode={mode!r} does not fit a {mesh.ndim}-D mesh. Use 'fully_shard' on a 1-D mesh, "
            "and 'hybrid_shard' on a 2-D mesh of (replicate, shard)."
        )
    if not isinstance(shard_dim, int) or shard_dim < 0:
        raise FSDPError(f"shard_dim must be an integer from 0 up, not {shard_dim!r}.")
    if boundary_of(model) is not None:
        raise FSDPError(
            f"data_parallel was already applied to this {type(model).__name__}. "
            "Apply it once, after the last change to the model's parameters."
        )
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise FSDPError("This model is under fully_shard. Use that or data_parallel, not both.")


def _sharding_of(site: Site, unit: Unit, shard_dim: int) -> Sharding:
    name, param = site.name, site.tensor
    if isinstance(site.module, nn.Embedding | nn.EmbeddingBag) and site.module.max_norm is not None:
        raise FSDPError(
            f"max_norm makes the forward write to {name}, and a write to a gathered copy is "
            "lost. Drop max_norm and renormalise the parameter after the optimizer's step."
        )
    if isinstance(param, DTensor) and not tracing.are_disjoint_slices(
        unit.mesh.device_mesh, param.device_mesh
    ):
        raise FSDPError(
            f"{name} is already a DTensor on {param.device_mesh}. To add data parallelism, slice "
            "both meshes from one named mesh, such as mesh['dp'] and mesh['tp']."
        )
    local = internals.local_of(param) if isinstance(param, DTensor) else param
    if not nn.parameter.is_lazy(local) and not tracing.is_plain(local):
        raise FSDPError(
            f"{name} is not a plain dense tensor, which data_parallel needs. "
            "fully_shard takes tensor subclasses."
        )
    found = Sharding.of(name, param, unit, lambda p: Shard(shard_dim if shard_dim < p.ndim else 0))
    if tracing.MISJUDGES_UNEVEN_STRIDES and found.dim and local.shape[found.dim] % unit.mesh.shards:
        raise FSDPError(
            f"{name} does not divide evenly on dimension {found.dim}, which needs torch 2.13 or "
            "later. Use shard_dim=0."
        )
    return found


def _route(index: int, site: Site, sharding: Sharding, unit: Unit, guard: Guard) -> Route:
    mesh, param, origin = unit.mesh, site.tensor, sharding.origin
    groups, cut = list(mesh.groups), None
    if sharding.dim is not None and mesh.shards > 1:
        cut = Cut(sharding.dim, origin.shape[sharding.dim], mesh.shards, groups.pop().group_name)
    cast = param.is_floating_point() and may_be_cast(site.module, unit.precision.param_dtype)
    split = isinstance(param, DTensor) and TensorParallel(param.device_mesh, param.placements)
    return Route(
        index,
        cut,
        replica_groups=tuple(group.group_name for group in groups if group.size() > 1),
        param_dtype=unit.precision.param_dtype if cast and not origin.keeps_dtype else None,
        reduce_dtype=reduce_dtype(unit.precision, param) if cast else None,
        tensor_parallel=split or None,
        guard=guard,
        # cuDNN repacks a recurrent layer's weights in place, which changes no value.
        watch_writes=not isinstance(site.module, nn.RNNBase),
    )
