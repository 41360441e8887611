"""Tensors that were built on the meta device and that no file holds: rebuild them, or refuse."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch.checkpoint import detach_tables, unsaved_buffer_names
from fsdp_impl._torch.engine import (
    as_bytes,
    local_or_plain,
    own_buffers,
    own_parameters,
    spec_of,
    wrap,
)
from fsdp_impl._torch.resting import reconnect_hooks
from fsdp_impl.boxes import own_box, same_bits
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.model.table import is_offloaded
from fsdp_impl.state import adapters, huggingface
from fsdp_impl.state.shards import fill

Slot = tuple[nn.Module, str]  # an attribute of a module, which sharding and to_empty leave valid

_INITIALISERS = ("reset_parameters", "reset_buffers", "init_weights")
_POISON = 0xFF  # NaN in every floating-point dtype
_POISONED = "_fsdp_poisoned"


def _table(slot: Slot) -> dict[str, Any]:
    module, name = slot
    tables = own_parameters(module), own_buffers(module)
    return next((table for table in tables if name in table), vars(module))


def tensor_in(slot: Slot) -> Tensor:
    return _table(slot)[slot[1]]


def slots(model: nn.Module) -> dict[str, Slot]:
    """Every parameter, buffer and constant tensor attribute, by each of its names."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        parameters, buffers = own_parameters(module), own_buffers(module)
        constants = {
            name: value
            for name, value in vars(module).items()
            # Weight and spectral normalisation compute their attribute anew in each forward.
            if isinstance(value, Tensor) and not parameters.keys() & {f"{name}_orig", f"{name}_v"}
        }
        for name, value in {**parameters, **buffers, **constants}.items():
            if value is not None:
                found[f"{prefix}.{name}".lstrip(".")] = (module, name)
    return found


def unsaved(model: nn.Module) -> dict[str, Slot]:
    """What has no value and is not part of the model's state dict."""
    return {
        name: slot
        for name, slot in slots(model).items()
        if (slot[1] in unsaved_buffer_names(slot[0]) or _table(slot) is vars(slot[0]))
        and _has_no_value(tensor_in(slot))
    }


def _has_no_value(tensor: Tensor) -> bool:
    if getattr(tensor, _POISONED, False):
        return bool((as_bytes(tensor.contiguous()) == _POISON).all())
    return tensor.is_meta and tensor.grad_fn is None


def rebuild_unsaved(model: nn.Module) -> dict[Slot, Tensor]:
    return rebuild(model, unsaved(model), torch.initial_seed())


def rebuild(model: nn.Module, wanted: dict[str, Slot], seed: int) -> dict[Slot, Tensor]:
    """Whole values for `wanted` from the model's own initialisers. The model is not touched."""
    values, failure = _try_rebuild(model, wanted, seed)
    if lost := [name for name, slot in wanted.items() if slot not in values]:
        raise FSDPError(
            f"{some(lost)} would be left uninitialised: built on the meta device, not among the "
            "saved tensors, and set by no initialiser. Give the module that owns it a "
            "reset_parameters() that sets it, or assign it a real tensor before loading"
        ) from failure
    return values


def _try_rebuild(
    model: nn.Module, wanted: dict[str, Slot], seed: int
) -> tuple[dict[Slot, Tensor], Exception | None]:
    if not wanted:
        return {}, None
    # A value counts as set if it comes out the same whatever its memory held before.
    targets, tensors = set(wanted.values()), {s: tensor_in(s) for s in slots(model).values()}
    first, failure = _initialise_copy(model, tensors, targets, seed, 0)
    second, _ = _initialise_copy(model, tensors, targets, seed, 1)
    return {
        slot: value
        for slot, value in first.items()
        if not value.is_meta
        and value.shape == tensor_in(slot).shape
        and same_bits(value, second[slot])
    }, failure


def shallow_copies(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each module a twin with the same tensors, which can be given others."""
    copies = {module: object.__new__(type(module)) for module in model.modules()}
    for module, twin in copies.items():
        vars(twin).update(vars(module))
        for name, value in vars(module).items():
            if type(value) in (dict, list, set):
                vars(twin)[name] = value.copy()
            elif isinstance(value, nn.Module):
                vars(twin)[name] = copies.get(value, value)
        detach_tables(twin, copies)
    return copies


def _initialise_copy(
    model: nn.Module, tensors: dict[Slot, Tensor], targets: set[Slot], seed: int, before: int
) -> tuple[dict[Slot, Tensor], Exception | None]:
    """Run the initialisers on a copy of the model in which only `targets` have memory."""
    copies = shallow_copies(model)
    real = {id(tensor_in(slot)) for slot in targets}
    for (module, name), tensor in tensors.items():
        device = "cpu" if id(tensor) in real else "meta"
        value = torch.full(tensor.shape, before, dtype=tensor.dtype, device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        _table((copies[module], name))[name] = nn.Parameter(value, False) if is_parameter else value

    owners, failure = {module for module, _ in targets}, None
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        for initialise in _initialisers(model, owners, copies, None):
            try:
                initialise()
            except Exception as error:  # another initialiser may still set what is wanted
                failure = error
    return {slot: tensor_in((copies[slot[0]], slot[1])).detach() for slot in targets}, failure


def _initialisers(
    module: nn.Module, owners: set[nn.Module], copies: dict[nn.Module, nn.Module], host: Any
) -> Iterator[Any]:
    """Children's before their parent's, as constructors run, for `owners` and their ancestors."""
    if owners.isdisjoint(module.modules()):
        return
    twin = copies[module]
    host = twin if huggingface.is_model(module) else host
    for child in module.children():
        yield from _initialisers(child, owners, copies, host)
    if twin is not host:
        for name in _INITIALISERS:
            method = getattr(twin, name) if hasattr(type(twin), name) else None
            with suppress(TypeError):  # not there, or it needs arguments
                inspect.signature(method).bind()  # type: ignore[arg-type]
                yield method
    if host is not None:
        yield lambda: huggingface.initialise(host, twin)
    if adapters.is_adapted(module):
        yield lambda: adapters.initialise(twin)


def materialise(
    model: nn.Module, rebuilt: dict[Slot, Tensor], device: torch.device | str | None = None
) -> None:
    """Give memory to all that is on the meta device, keeping ties and each Parameter object."""
    places = slots(model).values()
    device = device or _device_of([tensor_in(slot) for slot in places])
    replaced: dict[int, tuple[Tensor, Tensor]] = {}
    for slot in places:
        tensor = tensor_in(slot)
        if tensor.is_meta and tensor.grad_fn is None:
            if isinstance(tensor, nn.Parameter):
                _give_memory(tensor, "cpu" if is_offloaded(*slot) else device)
                continue
            if id(tensor) not in replaced:
                replaced[id(tensor)] = tensor, torch.empty_like(tensor, device=device)
            _table(slot)[slot[1]] = replaced[id(tensor)][1]
    for slot in places:
        quantised.give_memory(tensor_in(slot))
    for slot, value in rebuilt.items():
        fill(tensor_in(slot), value[own_box(tensor_in(slot)).index])
        vars(tensor_in(slot)).pop(_POISONED, None)


def _device_of(tensors: list[Tensor]) -> torch.device | str:
    meshes = (t.device_mesh.device_type for t in tensors if isinstance(t, DTensor))
    return next(meshes, None) or next((t.device for t in tensors if not t.is_meta), "cpu")


def _give_memory(parameter: nn.Parameter, device: torch.device | str) -> None:
    local = local_or_plain(parameter)
    if isinstance(parameter, DTensor) and type(local) is Tensor and local.is_contiguous():
        shard = torch.empty(local.shape, dtype=local.dtype, device=device)  # `empty_like` is slow
        real: Any = wrap(shard, spec_of(parameter))
        real.requires_grad, real.__class__ = parameter.requires_grad, type(parameter)
    else:
        empty = torch.empty_like(parameter.detach(), device=device)
        real = nn.Parameter(empty, parameter.requires_grad)
    for name, value in vars(parameter).items():
        vars(real).setdefault(name, value)
    if not isinstance(parameter, DTensor) and type(real) is nn.Parameter:
        real.__class__ = type(parameter)
    torch.utils.swap_tensors(parameter, real)
    reconnect_hooks(parameter)


@contextmanager
def rebuilding_buffers(model: nn.Module) -> Iterator[None]:
    """Around `to_empty`: fill the buffers that no later load would.

    Those that cannot be rebuilt are poisoned, so that a load can tell whether anyone has set them.
    """
    wanted = {
        name: slot
        for name, slot in slots(model).items()
        if slot[1] in unsaved_buffer_names(slot[0]) and not isinstance(tensor_in(slot), DTensor)
    }
    empty = {name: slot for name, slot in wanted.items() if _has_no_value(tensor_in(slot))}
    values = {slot: tensor_in(slot) for name, slot in wanted.items() if name not in empty}
    values |= _try_rebuild(model, empty, torch.initial_seed())[0]
    yield
    for slot in wanted.values():
        buffer = tensor_in(slot)
        if buffer.is_meta or not buffer.numel():
            continue
        if slot in values:
            fill(buffer, values[slot])
        else:
            as_bytes(buffer).fill_(_POISON)
            setattr(buffer, _POISONED, True)
