"""The reference: a `fully_shard` that shards nothing. It shares no code with the engine.

Every rank keeps whole weights. After each backward the new gradients are added with plain
all-reduces, and only then handed to autograd, so that hooks see what one process's would. Ranks
may use different parameters, and whether gradient sync is on makes no difference.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.harness._torch import scripts as internals
from fsdp_impl.harness._torch.training import BatchNorm, stand_in
from fsdp_impl.harness.tensors import cast_floats

_UNIT, _MESHES = "_reference_unit", "_reference_meshes"

_units: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id, inner ones first
_stated = WeakIdKeyDictionary()  # the mesh of each tensor that a state dict has given out
_casts: list[ExitStack] = []  # one for each module that is being called
_cast: set[nn.Module] = set()  # modules that hold copies in their compute dtype


class Unsupported(NotImplementedError):
    """The script asks for something that has no plain equivalent."""


@dataclass
class _Unit:
    """The options of one `fully_shard` call that change results."""

    mesh: DeviceMesh
    policy: Any
    sums: bool
    divide_factor: float | None = None
    is_root: bool = True

    def __deepcopy__(self, memo: Any) -> "_Unit":
        return copy.copy(self)


class _Meshes(dict[str, DeviceMesh | None]):
    """A module's parameters that are not on their unit's mesh. An ignored one is on none."""

    def __deepcopy__(self, memo: Any) -> "_Meshes":
        return self


class _Site(NamedTuple):
    """An attribute that holds a parameter, with the options that apply to it."""

    holder: nn.Module
    name: str
    parameter: Tensor
    unit: _Unit


class _Replicated(fsdp.FSDPModule):
    """What scripts call on a sharded module. Nearly all of it only tunes a runtime."""

    _plain_class: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain_class(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._plain_class,), vars(self)

    def no_sync(self) -> Any:
        return nullcontext()

    def unshard(self, async_op: bool = False) -> Any:
        return fsdp.UnshardHandle() if async_op else None

    def set_gradient_divide_factor(self, factor: float) -> None:
        vars(self)[_UNIT].divide_factor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def to_empty(self: Any, *, device: Any, recurse: bool = True) -> Any:
        """Buffers that the script never fills hold NaN. Those that no load would fill stay."""
        unsaved = {module: internals.unsaved_buffers(module) for module in self.modules()}
        super().to_empty(device=device, recurse=recurse)  # type: ignore[misc]
        for tensor in self.buffers(recurse):
            if tensor.is_floating_point():
                tensor.detach().fill_(math.nan)
        for module, buffers in unsaved.items() if recurse else ():
            _refill(self, module, buffers)
        return self

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A script may ask its tensors where they lie, to distribute stored ones like them."""
        state = super().state_dict(*args, **kwargs)  # type: ignore[misc]
        for tensor in state.values():
            if type(tensor) is Tensor:
                _stated[tensor] = vars(self)[_UNIT].mesh
        return state

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        state = copy.copy(state_dict)
        for name, tensor in state_dict.items():
            if isinstance(tensor, DTensor) and tensor.device_mesh == vars(self)[_UNIT].mesh:
                state[name] = tensor.full_tensor().detach()
        with _keeping_ties(self):
            return super().load_state_dict(state, *args, **kwargs)  # type: ignore[misc]

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _keeping_ties(self):
            return super(fsdp.FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]


class _Whereabouts:
    """An attribute of a state dict's tensors that is neither copied nor saved with them."""

    def __init__(self, of_mesh: Callable[[DeviceMesh], Any]) -> None:
        self._of_mesh = of_mesh

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        if tensor is None:
            return self
        if tensor not in _stated:
            raise AttributeError(f"a plain {owner.__name__} has no device_mesh or placements")
        return self._of_mesh(_stated[tensor])


def tell_whereabouts() -> None:
    """For the rest of the process, the tensors of a state dict say that they are replicated."""
    cls: Any = Tensor
    cls.device_mesh = _Whereabouts(lambda mesh: mesh)
    cls.placements = _Whereabouts(lambda mesh: (Replicate(),) * mesh.ndim)


def _no_effect(*args: Any, **kwargs: Any) -> None:
    pass


def _changes_the_sum(*args: Any, **kwargs: Any) -> None:
    raise Unsupported("the script has a collective of its own for gradients")


for _name in {*dir(fsdp.FSDPModule), "finalize_backward"} - vars(_Replicated).keys():
    if _name.startswith(("set_custom_", "set_all_reduce_hook", "set_reduce_scatter_input")):
        setattr(_Replicated, _name, _changes_the_sum)
    elif _name.lstrip("_").startswith(("set_", "reset_", "reshard", "finalize_")):
        setattr(_Replicated, _name, _no_effect)


@functools.cache
def _replicated_class(cls: Any) -> type:
    names = {"_plain_class": cls, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(f"FSDP{cls.__name__}", (_Replicated, cls), names)


def _blank(cls: type) -> Any:
    return object.__new__(_replicated_class(cls))


@contextmanager
def _keeping_ties(model: nn.Module) -> Iterator[None]:
    sites: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in stored_parameters(module).items():
            sites.setdefault(id(parameter), []).append((module, name))
    yield
    for first, *others in sites.values():
        for module, name in others:
            setattr(module, name, getattr(*first))


def _refill(model: Any, module: nn.Module, buffers: dict[str, Tensor]) -> None:
    for name, old in buffers.items():
        if not old.is_meta:
            getattr(module, name).copy_(old)
        elif hasattr(model, "_init_weights") and not list(module.parameters()):
            model._init_weights(module)  # transformers' way to compute such tables


# Sharding


def fully_shard(
    modules: list[nn.Module],
    mesh: DeviceMesh,
    device: torch.device,
    *,
    mp_policy: Any = None,
    ignored_params: Iterable[Tensor] | None = None,
    shard_placement_fn: Any = None,
    grad_reduction: str | None = None,
    dp_mesh_dims: Any = None,
    **options_that_change_no_result: Any,
) -> None:
    """Make a unit of `modules`. All ranks start from the first one's parameters and buffers."""
    if dp_mesh_dims is not None:
        raise Unsupported("dp_mesh_dims needs DTensors")
    unit = _Unit(mesh, mp_policy, grad_reduction == "sum")
    ignored = set(map(id, ignored_params or ()))
    for module in modules:
        for holder in _own_modules(module):
            _take_parameters(holder, mesh, device, ignored, shard_placement_fn)
            _take_buffers(holder, mesh, device, getattr(mp_policy, "buffer_dtype", None))
            internals.mark_as_sharded(holder, True)
            own = stored_parameters(holder).values()
            if getattr(mp_policy, "param_dtype", None) or any(map(_has_hooks, own)):
                holder.register_forward_pre_hook(_begin_casting, prepend=True)
                holder.register_forward_hook(_end_casting, always_call=True)
        for inner in module.modules():
            if _UNIT in vars(inner):
                vars(inner)[_UNIT].is_root = False
        vars(module)[_UNIT] = unit
        module.__class__ = _replicated_class(type(module))  # type: ignore[arg-type]
        module.register_forward_pre_hook(_cast_inputs, prepend=True, with_kwargs=True)
        module.register_forward_hook(_cast_outputs)
        _units[id(module)] = module


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    if _UNIT not in vars(module):
        yield module
        for child in module.children():
            yield from _own_modules(child)


@torch.no_grad()
def _take_parameters(
    holder: nn.Module, mesh: DeviceMesh, device: torch.device, ignored: set[int], place: Any
) -> None:
    meshes = vars(holder).setdefault(_MESHES, _Meshes())
    for name, parameter in stored_parameters(holder).items():
        if id(parameter) in ignored:
            meshes[name] = None
            continue
        if isinstance(parameter, DTensor) and _has_hooks(parameter.to_local()):
            raise Unsupported("a weight has both all-gather hooks and tensor parallelism")
        if _has_hooks(parameter):
            _mesh_of_one(device.type)  # now, while all ranks are here to make it
        if place and (info := getattr(place(parameter), "mesh_info", None)):
            meshes[name] = info.mesh
        if not parameter.is_meta:
            if not isinstance(parameter, DTensor) and parameter.device != device:
                _move(parameter, device)
            _copy_first_rank(parameter, meshes.get(name, mesh).get_all_groups())


def _move(parameter: Tensor, device: torch.device) -> None:
    """In place, so that ties last."""
    if _has_hooks(parameter):
        moved = nn.Parameter(parameter.to(device), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, moved)
    else:
        parameter.data = parameter.to(device)


def _take_buffers(
    holder: nn.Module, mesh: DeviceMesh, device: torch.device, dtype: torch.dtype | None
) -> None:
    for buffer in holder.buffers(recurse=False):
        if dtype and buffer.is_floating_point():
            buffer.data = buffer.to(dtype)
        if not (buffer.is_meta or isinstance(buffer, DTensor)):
            buffer.data = buffer.to(device)
            _copy_first_rank(buffer, mesh.get_all_groups())


def _local(tensor: Tensor) -> Tensor:
    if (local := internals.plain_local(tensor)) is None:
        raise Unsupported(f"a weight is a {type(tensor).__name__}, whose values cannot be read")
    return local


def _copy_first_rank(tensor: Tensor, groups: list[Any]) -> None:
    local = _local(tensor)
    if local.numel():
        sent = local.clone(memory_format=torch.contiguous_format)
        for group in groups:
            dist.broadcast(sent.view(-1).view(torch.uint8), group=group, group_src=0)
        if not torch.equal(sent, local):  # an expanded buffer cannot be written to
            local.copy_(sent)


def _sites() -> list[_Site]:
    """The parameters that are in a unit now, whenever they came there."""
    sites: list[_Site] = []
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, outer: _Unit) -> None:
        seen.add(module)
        unit = vars(module).get(_UNIT, outer)
        unit = replace(unit, divide_factor=unit.divide_factor or outer.divide_factor)
        for name, parameter in stored_parameters(module).items():
            if (mesh := vars(module).get(_MESHES, {}).get(name, unit.mesh)) is not None:
                sites.append(_Site(module, name, parameter, replace(unit, mesh=mesh)))
        for child in module.children():
            if child not in seen:
                visit(child, unit)

    for module in reversed(list(_units.values())):
        if module not in seen:
            sums = any(vars(m)[_UNIT].sums for m in module.modules() if _UNIT in vars(m))
            visit(module, replace(vars(module)[_UNIT], divide_factor=1.0 if sums else None))
    return sites


def seeds_differ(mesh: DeviceMesh) -> bool:
    seed = torch.initial_seed() >> 1 ^ (torch.initial_seed() & 1) << 40
    seeds = torch.tensor([seed, -seed], device=mesh.device_type)
    _all_reduce(seeds, mesh, dist.ReduceOp.MAX)
    return bool(seeds.sum())


@torch.no_grad()
def join_draws(model: nn.Module) -> bool:
    """Give each weight the rows that their owners hold, if ranks have different seeds.

    That is what drawing weights after sharding then means. Returns whether any weight changed.
    """
    modules, changed = set(model.modules()), False
    for mesh, sites in _by_mesh(s for s in _sites() if s.holder in modules).items():
        *replicas, shards = mesh.get_all_groups()
        for site in sites if seeds_differ(mesh) else ():
            rows = torch.atleast_1d(_local(site.parameter))
            if rows.is_floating_point() and rows.element_size() > 1:
                size = math.ceil(len(rows) / shards.size())
                mine = slice(shards.rank() * size, (shards.rank() + 1) * size)
                joined = rows.new_zeros(rows.shape)
                joined[mine] = rows[mine]
                dist.all_reduce(joined, group=shards)
                _copy_first_rank(joined, replicas)
                changed |= not torch.equal(joined, rows)
                rows.copy_(joined)
    return changed


def load_weights(model: Any, source: Any, revision: str | None, device: torch.device) -> None:
    """What `auto_shard(weights=...)` does, by transformers' own loader or by names."""
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    if hasattr(model, "config_class") and hasattr(model, "from_pretrained"):
        options = {"config": model.config, "revision": revision, "output_loading_info": True}
        dtype = functools.reduce(torch.promote_types, dtypes.values())
        with torch.random.fork_rng(devices=[]):
            loaded, found = model._plain_class.from_pretrained(source, dtype=dtype, **options)
        stored = dict((*loaded.state_dict().items(), *loaded.named_buffers(remove_duplicate=False)))
        stored = {name: t for name, t in stored.items() if name not in found["missing_keys"]}
    else:
        files = sorted(Path(source).glob("*.safetensors"))
        stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    if missing := model.state_dict().keys() - stored.keys():
        raise Unsupported(f"weights= has no tensor with the name {min(missing)}")
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        model.to_empty(device=device)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in stored:
            tensor.detach().copy_(stored[name])


@contextmanager
def unsharded(model: nn.Module, *, writeback: bool = False) -> Iterator[None]:
    """Changes to the weights are dropped, or with `writeback` the first rank's are kept."""
    modules = set(model.modules())
    sites = [site for site in _sites() if site.holder in modules]
    kept = [] if writeback else [(p, p.detach().to("cpu", copy=True)) for _, _, p, _ in sites]
    for module in modules:
        internals.mark_as_sharded(module, False)
    try:
        yield
    finally:
        for module in modules:
            internals.mark_as_sharded(module, True)
        for parameter, values in kept:
            parameter.data.copy_(values)
    for site in sites if writeback else ():
        _copy_first_rank(site.parameter, site.unit.mesh.get_all_groups())


# Mixed precision, and all-gather hooks


def _has_hooks(parameter: Tensor) -> bool:
    return hasattr(parameter, "fsdp_pre_all_gather")


@functools.cache
def _mesh_of_one(device_type: str) -> DeviceMesh:
    shape = (dist.get_world_size(), 1)
    return init_device_mesh(device_type, shape, mesh_dim_names=("all", "one"))["one"]


class _ThroughHooks(torch.autograd.Function):
    """What a weight's all-gather hooks make of it as one shard. Its gradient passes as it is."""

    @staticmethod
    def forward(ctx: Any, weight: Any, holder: nn.Module, policy: Any) -> Tensor:
        ctx.dtype, before = weight.dtype, weight.fsdp_pre_all_gather
        given = _mesh_of_one(weight.device.type), weight.shape, weight.stride(), holder, policy
        sent, metadata = before(*given[: len(inspect.signature(before).parameters)])
        dtype = policy.param_dtype or weight.dtype
        return weight.fsdp_post_all_gather(tuple(sent), metadata, dtype)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.to(ctx.dtype), None, None


@torch.enable_grad()
def _as_computed_with(site: _Site) -> Tensor:
    """BatchNorm's weights are never cast."""
    holder, _, parameter, unit = site
    policy = unit.policy or fsdp.MixedPrecisionPolicy()
    if _has_hooks(parameter):
        return _ThroughHooks.apply(parameter, holder, policy)
    is_cast = parameter.is_floating_point() and not isinstance(holder, BatchNorm)
    return parameter.to(policy.param_dtype) if is_cast and policy.param_dtype else parameter


@contextmanager
def _computing(within: nn.Module | None, sites: list[_Site]) -> Iterator[None]:
    """Modules hold their weights in the form that a forward computes with."""
    modules = {site.holder for site in sites} if within is None else set(within.modules())
    modules -= _cast
    copies: dict[tuple[int, Any], Tensor] = {}
    with ExitStack() as undo:
        _cast.update(modules)
        undo.callback(_cast.difference_update, modules)
        for site in (site for site in sites if site.holder in modules):
            key = id(site.parameter), getattr(site.unit.policy, "param_dtype", None)
            if key not in copies:
                copies[key] = _as_computed_with(site)
            if copies[key] is not site.parameter:
                undo.callback(stand_in(site.holder, site.name, copies[key]))
        yield


def _begin_casting(module: nn.Module, args: Any) -> None:
    _casts.append(ExitStack())
    if module not in _cast:
        _casts[-1].enter_context(_computing(module, _sites()))


def _end_casting(module: nn.Module, args: Any, output: Any) -> None:
    _casts.pop().close()


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    _units.setdefault(id(module), module)  # a deep copy is first seen here
    unit = vars(module)[_UNIT]
    at_the_root = unit.is_root and getattr(unit.policy, "cast_root_forward_inputs", False)
    if unit.policy and unit.policy.param_dtype and (unit.policy.cast_forward_inputs or at_the_root):
        return cast_floats((args, kwargs), unit.policy.param_dtype)
    return None


def _cast_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    dtype = getattr(vars(module)[_UNIT].policy, "output_dtype", None)
    return cast_floats(output, dtype) if dtype else None


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    if _UNIT not in vars(module):
        return
    method = getattr(module, method_name)

    @functools.wraps(method)
    def as_a_forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast_inputs(module, args, kwargs) or (args, kwargs)
        with _computing(module, _sites()):
            output = method(*args, **kwargs)
        cast = _cast_outputs(module, args, output)
        return output if cast is None else cast

    setattr(module, method_name, as_a_forward)


# Gradients


def _all_reduce(tensor: Tensor, mesh: DeviceMesh, op: Any = dist.ReduceOp.SUM) -> None:
    for group in mesh.get_all_groups():
        dist.all_reduce(tensor, op, group)


def _by_mesh(sites: Iterable[_Site]) -> dict[DeviceMesh, list[_Site]]:
    """With one site for each parameter."""
    found: dict[DeviceMesh, list[_Site]] = {}
    for site in {id(site.parameter): site for site in sites}.values():
        found.setdefault(site.unit.mesh, []).append(site)
    return found


class Reducer:
    """Stands in for autograd's two entry points.

    As a control, it adds and takes norms in another precision: in 16 bits where the script's policy
    allows that, and otherwise in float64.
    """

    def __init__(self, control: bool) -> None:
        self._control = control
        self._backward, self._grad = torch.autograd.backward, torch.autograd.grad
        self._running = False

    def install(self) -> None:
        """For the rest of the process."""
        vars(torch.autograd).update(backward=self._reducing_backward, grad=self._reducing_grad)
        if self._control:
            internals.wrap_total_norm(_in_float64)

    @contextmanager
    def _autograd(self, sites: list[_Site]) -> Iterator[None]:
        self._running = True
        try:
            with _computing(None, sites):  # for recomputations
                yield
        finally:
            self._running = False

    def _reducing_backward(self, *args: Any, **kwargs: Any) -> None:
        if self._running or _cast:  # inside a reentrant checkpoint, or a forward
            return self._backward(*args, **kwargs)
        sites = _sites()
        trained = _by_mesh(site for site in sites if site.parameter.requires_grad)
        earlier = {site.parameter: site.parameter.grad for s in trained.values() for site in s}
        for parameter in earlier:
            parameter.grad = None
        try:
            with self._autograd(sites), internals.without_hooks(earlier):
                self._backward(*args, **kwargs)
            new = {parameter: parameter.grad for parameter in earlier}
        finally:
            for parameter, gradient in earlier.items():
                parameter.grad = gradient
        for mesh, group in trained.items():
            for site in _used(mesh, group, [new[site.parameter] for site in group]):
                self._backward(site.parameter, self._reduce(site, new.pop(site.parameter)))

    def _reducing_grad(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._running or _cast or isinstance(inputs, dict):
            return self._grad(outputs, inputs, *args, **kwargs)
        inputs = list(inputs) if not isinstance(inputs, Tensor) else [inputs]
        sites = {id(site.parameter): site for site in _sites()}
        with self._autograd(_sites()):
            found = list(self._grad(outputs, inputs, *args, **kwargs))
        for number, tensor in enumerate(inputs):
            site, gradient = sites.get(id(tensor)), found[number]
            if site and gradient is not None and gradient.requires_grad:
                raise Unsupported("the script differentiates the gradient of a parameter")
            if site and _used(site.unit.mesh, [site], [gradient]):
                found[number] = self._reduce(site, gradient)
        return tuple(found)

    @torch.no_grad()
    def _reduce(self, site: _Site, gradient: Tensor | None) -> Tensor:
        parameter, unit = site.parameter, site.unit
        if gradient is None:
            gradient = torch.zeros_like(parameter)
        if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
            gradient = gradient.redistribute(placements=parameter.placements)
        gradient = (
            gradient.clone() if isinstance(gradient, DTensor) else gradient.to_dense().clone()
        )
        local = _local(gradient)
        total = local.to(self._sum_dtype(local.dtype, unit.policy)).contiguous()
        _all_reduce(total, unit.mesh)
        local.copy_(total / (unit.divide_factor or unit.mesh.size()))
        return gradient

    def _sum_dtype(self, stored: torch.dtype, policy: Any) -> torch.dtype:
        asked = (policy and (policy.reduce_dtype or policy.param_dtype)) or stored
        if self._control and asked.itemsize == 2:
            return asked
        return torch.promote_types(stored, torch.float64 if self._control else torch.float32)


def _used(mesh: DeviceMesh, sites: list[_Site], gradients: list[Tensor | None]) -> list[_Site]:
    """Those for which any rank has a gradient."""
    flags = [int(gradient is not None) for gradient in gradients]
    counts = torch.tensor(flags, device=mesh.device_type)
    _all_reduce(counts, mesh)
    return [site for site, count in zip(sites, counts.tolist(), strict=True) if count]


def _in_float64(total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def wide_total_norm(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if not tensors or any(isinstance(t, DTensor) or t.is_complex() for t in tensors):
            return total_norm(tensors, norm_type, *args, **kwargs)
        order = float(norm_type)
        norms = [torch.linalg.vector_norm(t, order, dtype=torch.float64) for t in tensors]
        return total_norm(norms, order, *args, **kwargs).to(tensors[0].dtype)

    return wide_total_norm
