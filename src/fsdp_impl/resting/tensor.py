"""`Resting`: the class of a sharded parameter, its gradient, and what is computed from them."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import (
    SAME_KIND,
    allows_shortcuts,
    call_directly,
    in_custom_forward,
    is_fake,
)
from fsdp_impl.each import assign
from fsdp_impl.nested import replace_tensors
from fsdp_impl.resting import (
    collectives,
    formulas,
    gathering,
    old_aliases,
    running,
    scratch,
    tracing,
    views,
)
from fsdp_impl.resting.calls import (
    Call,
    Kind,
    in_custom_function,
    is_tracked,
    kind_of,
    name_of,
    tensors_in,
)
from fsdp_impl.resting.mixing import whole_for_a_transform
from fsdp_impl.resting.numbers import READERS
from fsdp_impl.resting.routing import route
from fsdp_impl.resting.shortcuts import Shortcut, norms_of, shortcut_for
from fsdp_impl.resting.wholes import is_offloaded, is_whole, replicated
from fsdp_impl.resting.writes import as_gradient_of, assign_data

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_ATTRIBUTES = "device dtype is_cpu is_cuda is_meta is_sparse layout ndim requires_grad shape"
_READ_NO_VALUE = """
    __len__ dim element_size is_complex is_contiguous is_floating_point numel size stride"""
_MARKS = (views.VIEW, scratch.SCRATCH, views.FORMULA, old_aliases.NUMBER)
_GRAD: Any = Tensor.grad
_get_grad, _set_grad, _delete_grad = _GRAD.__get__, _GRAD.__set__, _GRAD.__delete__


class Resting(DTensor):
    """A DTensor that gives what one process's tensor gives. docs/weights.md has the rules."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        run = _run_outside_compiler if torch.compiler.is_compiling() else _run
        return run(function, types, args, kwargs or {})

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Any:
        """The compiler insists that its stand-in for an input has the input's class."""
        tensor = DTensor.__tensor_unflatten__(*args)
        tensor.__class__ = Resting
        return tensor

    @property
    def grad(self) -> Any:
        """The gradient, which is at rest too."""
        if running.unsettled:
            running.settle()
        grad = call_directly(_get_grad, (), (self,))
        return put_to_rest(grad) if type(grad) is DTensor else grad

    @grad.setter
    def grad(self, value: Any) -> None:
        running.settle()
        with internals.without_subclass_functions():
            _set_grad(self, None if value is None else as_gradient_of(self, value))

    @grad.deleter
    def grad(self) -> None:
        call_directly(_delete_grad, (), (self,))

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """The whole. Unless `grad_placements` says otherwise, its gradient is reduced."""
        return _full_tensor(self, grad_placements)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """As DTensor's."""
        if tracing.is_stand_in(self):
            tracing.leave_graph_if(is_tracked(self), "redistribute")
            return super().redistribute(*args, **kwargs)
        with _reading(self):
            return put_to_rest(super().redistribute(*args, **kwargs))

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        """As DTensor's. After `redistribute` to all ranks, it is `full_tensor` spelt out."""
        if tracing.is_stand_in(self):
            return super().to_local(grad_placements=grad_placements)
        with _reading(self):
            if grad_placements is None and is_tracked(self) and not self.is_leaf and is_whole(self):
                return _full_tensor(self, None)
            if grad_placements is None and is_tracked(self) and is_offloaded(self):
                return gathering.OffloadedShard.apply(self)
            return super().to_local(grad_placements=grad_placements)

    def data_ptr(self) -> int:
        """For a kernel in a custom Function, that of the whole. A DTensor's own is null."""
        with internals.without_subclass_functions():
            whole = None
            if in_custom_function() and not tracing.is_stand_in(self):
                gathering.expect_whole_gradient(self)
                device = torch.device(self.device_mesh.device_type)
                owned = scratch.is_own(self) or scratch.claim(self, device)
                whole = scratch.values_of(self) if owned else gathering.borrow(self)
            fits = whole is not None and whole.dtype == self.dtype  # a kernel goes by the latter
            return Tensor.data_ptr(whole if fits else self)  # type: ignore[arg-type]

    @classmethod
    def total_norm(cls, tensors: list[Tensor], order: float) -> Tensor | None:
        """For torch's clipping. None if it must take them one by one."""
        running.settle()
        with internals.without_subclass_functions():
            if not allows_shortcuts() or (norms := norms_of(cls, tensors, order)) is None:
                return None
            total = torch.linalg.vector_norm(_full_tensor(norms, None), order)
            return put_to_rest(replicated(total, norms))

    for_transform = internals.outside_compiler(whole_for_a_transform)
    redistribute_shard = staticmethod(collectives.redistribute_shard)
    gathering_all = staticmethod(collectives.gathering_all)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.storage_offset() and self.is_leaf:  # torch cannot copy one with an offset
            return memo.setdefault(
                id(self), self.detach().clone().requires_grad_(self.requires_grad)
            )
        if self.is_leaf:
            put_to_rest(self.grad)  # which may have one too
        with _as_stored(self):
            return put_to_rest(copy.deepcopy(self, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a DTensor, which `torch.load` accepts with or without this package."""
        with _as_stored(self):
            return self.__reduce_ex__(protocol)


def _read_directly(name: str) -> Any:
    """What describes a tensor is read often. `__torch_function__` would take ten times as long."""
    original = getattr(Tensor, name)
    if callable(original):
        return lambda *args, **kwargs: call_directly(original, (), args, kwargs)
    read = original.__get__

    def write(tensor: Tensor, value: Any) -> None:
        running.settle()
        call_directly(original.__set__, (), (tensor, value))

    return property(lambda tensor: call_directly(read, (), (tensor,)), write)


# torch's asynchronous saves copy the slots that a tensor's class names, and not those it inherits.
Resting.__slots__ = DTensor.__slots__  # type: ignore[assignment]
for _name in (*_ATTRIBUTES.split(), *_READ_NO_VALUE.split()):
    setattr(Resting, _name, _read_directly(_name))
for _method, _reader in READERS.items():
    setattr(Resting, _method.__name__, _reader)


def can_rest(tensor: Any) -> bool:
    """Whether it is a DTensor with values. A fake one is left to torch."""
    return type(tensor) in (DTensor, Resting) and not is_fake(internals.local_of(tensor))


def put_to_rest(tensor: Any) -> Any:
    if can_rest(tensor):
        tensor.__class__ = Resting
    return tensor


def set_class(tensors: Iterable[Tensor], cls: type[DTensor]) -> None:
    """Every step does this to every parameter, so the loop is in C."""
    assign(tensors, "__class__", repeat(cls))


@contextmanager
def as_dtensors(tensors: Iterable[Any]) -> Iterator[None]:
    """Have those that are at rest be plain DTensors for a while, which torch dispatches in C++."""
    resting = [tensor for tensor in tensors if type(tensor) is Resting]
    set_class(resting, DTensor)
    try:
        yield
    finally:
        set_class(resting, Resting)


@contextmanager
def _as_stored(tensor: Resting) -> Iterator[None]:
    """With no trace of being at rest."""
    attributes = vars(tensor)
    tensor.__dict__ = {name: value for name, value in attributes.items() if name not in _MARKS}
    try:
        with as_dtensors([tensor]):
            yield
    finally:
        tensor.__dict__ = attributes


@lru_cache(maxsize=1024)
def _facts(function: Any) -> tuple[bool, Shortcut | None]:
    """Whether it reads no value, and its shortcut."""
    name, is_attribute = name_of(function), getattr(function, "__name__", "") == "__get__"
    names = SAME_KIND, *_READ_NO_VALUE.split()
    no_value = kind_of(name) is Kind.OTHER if is_attribute else name in names
    return no_value, shortcut_for(function)


def _run(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    reads_no_value, shortcut = _facts(function)
    if reads_no_value:
        return call_directly(function, (), args, kwargs)
    if running.unsettled:
        running.settle()
    if shortcut and allows_shortcuts():
        with internals.without_subclass_functions():
            if (result := shortcut(Resting, function, args, kwargs)) is not NotImplemented:
                return result
    with collectives.operation.on(args):
        result = _compute(function, types, args, kwargs)
    if torch.is_grad_enabled():
        with internals.without_subclass_functions():
            _prepare_backward(tensors_in((*args, *kwargs.values())), tensors_in(result))
    return result


def _prepare_backward(operands: list[Tensor], results: list[Tensor]) -> None:
    """DTensor's own backward may communicate, and may give a gradient another layout."""
    nodes = [each.grad_fn for each in results if isinstance(each, DTensor) and each.grad_fn]
    if not nodes or any(map(tracing.is_stand_in, operands)):
        return
    if any(map(is_offloaded, operands)):
        running.offloaded_in_graph = True
    if all(model.at_rest for model in running.models):
        for node in nodes:
            node.register_prehook(running.make_way)
    for each in operands:
        if type(each) is Resting and each.is_leaf and each.requires_grad and 1 in each.shape:
            gathering.keep_layout_of_gradient(each)


def _compute(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    call = Call(function, args, kwargs)
    if function in _BACKWARDS:
        return _run_backward(call)
    if function in READERS:  # called as in `map(Tensor.item, norms)`
        return READERS[function](*args, **kwargs)
    others = [each for each in types if not (each is Tensor or issubclass(each, Resting))]
    if others and not any(map(quantised.is_wrapped, call.plain)):
        with as_dtensors(call.tensors):  # the other subclass has its say, as it has on a DTensor
            if not any(isinstance(each, Resting) for each in call.tensors):
                return call.run()
    with internals.without_subclass_functions():
        if any(map(tracing.is_stand_in, call.tensors)):
            return tracing.trace(call)
        if call.name == "__set__":
            return assign_data(*args) if function.__self__.__name__ == "data" else call.run()
        # With a DTensor of the program's own in its graph, the program sees to the gradients.
        foreign = [each for each in call.tensors if type(each) is DTensor]
        resting = [each for each in call.tensors if type(each) is Resting]
        if in_custom_forward():
            for each in resting:
                gathering.expect_whole_gradient(each)
        set_class(resting, DTensor)
        try:
            result = route(call) if foreign else formulas.recording(call, route)
        finally:
            set_class(resting, Resting)
        for tensor in tensors_in(result):
            if not (foreign and (tensor.requires_grad or any(tensor is t for t in foreign))):
                put_to_rest(tensor)
        return result


_run_outside_compiler = internals.outside_compiler(_run)


def _run_backward(call: Call) -> Any:
    """Parameters stay at rest meanwhile, for the hooks and Functions that it runs."""
    args, kwargs = list(call.args), dict(call.kwargs)
    args[0] = replace_tensors(args[0], lambda each: type(each) is Resting, _own_or_same)
    if call.function is not torch.autograd.grad:
        if kwargs.get("inputs") is not None:
            kwargs["inputs"] = _edges(kwargs["inputs"])
        with as_dtensors(tensors_in(args[0])):
            return call.function(*args, **kwargs)
    outputs, inputs = args
    fills = kwargs.pop("materialize_grads", False)
    with as_dtensors(tensors_in(outputs)):
        gradients = call.function(outputs, _edges(inputs), **kwargs)
    return tuple(
        torch.zeros_like(each) if fills and gradient is None else put_to_rest(gradient)
        for each, gradient in zip(inputs, gradients, strict=True)
    )


def _own_or_same(output: Any) -> Tensor:
    with internals.without_subclass_functions():
        own = gathering.own_value(output)
    return output if own is None else own


def _edges(inputs: Any) -> tuple[Any, ...]:
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    with internals.without_subclass_functions():
        return tuple(get_gradient_edge(t) if isinstance(t, Resting) else t for t in inputs)


@contextmanager
def _reading(tensor: Resting) -> Iterator[None]:
    with internals.without_subclass_functions(), collectives.operation.on(tensor):
        running.settle()
        views.bring_up_to_date([tensor])
        if is_tracked(tensor) and is_offloaded(tensor):
            running.offloaded_in_graph = True
        if in_custom_forward():
            gathering.expect_whole_gradient(tensor)
        yield


@internals.outside_compiler
def _full_tensor(tensor: Resting, grad_placements: Any) -> Tensor:
    if tracing.is_stand_in(tensor):
        tracing.leave_graph_if(grad_placements is None and is_tracked(tensor), "full_tensor")
        return DTensor.full_tensor(tensor, grad_placements=grad_placements)
    with _reading(tensor), as_dtensors([tensor]):
        if scratch.is_own(tensor):
            return scratch.values_of(tensor)
        if grad_placements is None and (is_tracked(tensor) or is_offloaded(tensor)):
            whole = gathering.gather(tensor, counts_once=gathering.is_penalty(tensor))
            return whole if gathering.is_for_a_loss(tensor) else whole.to(tensor.device)
        if not is_tracked(tensor):
            local, spec = internals.local_of(tensor), internals.spec_of(tensor)
            if (joined := collectives.joined(local, spec)) is not None:
                return joined
        return DTensor.full_tensor(tensor, grad_placements=grad_placements)
