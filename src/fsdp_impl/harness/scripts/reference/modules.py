"""The class that a unit gets, with the methods that scripts call on a sharded module."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.harness._torch import scripts as internals
from fsdp_impl.harness.scripts.reference.units import (
    UNIT,
    Unsupported,
)

_stated = WeakIdKeyDictionary()  # the mesh of each tensor that a state dict has given out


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
        vars(self)[UNIT].divide_factor = factor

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
                _stated[tensor] = vars(self)[UNIT].mesh
        return state

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        state = copy.copy(state_dict)
        for name, tensor in state_dict.items():
            if isinstance(tensor, DTensor) and tensor.device_mesh == vars(self)[UNIT].mesh:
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
def replicated_class(cls: Any) -> type:
    names = {"_plain_class": cls, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(f"FSDP{cls.__name__}", (_Replicated, cls), names)


def _blank(cls: type) -> Any:
    return object.__new__(replicated_class(cls))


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
