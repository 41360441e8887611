"""Running a model on CPU tensors that have a size and no memory.

Meta and fake tensors would not do: FSDP2 refuses the first, transformers takes other paths on the
second, and neither can answer a model that looks at its tokens, its mask or its routing. Here what
is small and known keeps its values, and only the rest is *dataless*. Such a tensor reads as zeros.
"""

import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from typing import Any, ClassVar, NamedTuple, Protocol
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_impl._torch.engine import storage_key

_CPU, _META = torch.device("cpu"), torch.device("meta")
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_ZEROS = 1 << 27  # bytes of untouched memory that all dataless tensors point into
# The most bytes that a result with values has: of floats, and of indices or masks.
_MOST_COMPUTED = {True: 1 << 22, False: 1 << 26}
_MOST_MADE_UP = 1 << 22
_RESHAPES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "resize_", "set_"}
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CHOICES = {"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"}


class Call(NamedTuple):
    """An operator's call, on meta tensors."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    read: list[Tensor]
    changed: list[Tensor]
    made: list[Tensor]
    operator: Any


class Observer(Protocol):
    """Who is told what happens under `dataless_tensors`. Storages go by their `storage_key`."""

    def price(self, call: Call) -> Any:
        """What `ran` is told of this call, and of all with the same shapes."""

    def ran(self, price: Any, inputs: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        """An operator has read or written memory."""

    def resized(self, key: int, nbytes: int) -> None:
        """A storage has been made, or given another size."""

    def freed(self, key: int) -> None:
        """A storage is gone."""


class _Result(NamedTuple):
    """The form of a tensor that an operator returns."""

    like: Tensor
    source: int | None  # the input whose memory it is in
    is_source: bool


class _Known(NamedTuple):
    """What follows from an operator and the forms of its arguments."""

    results: list[Any]
    tree: Any
    price: Any
    small: bool


@contextmanager
def dataless_tensors(observer: Observer) -> Iterator[Callable[[Tensor], Tensor]]:
    """Run operators without memory. Gives a function that makes a dataless tensor like another."""
    mode = _Dataless(observer)

    def size(storage: Any) -> int:
        return mode.dataless.get(storage._cdata, storage.nbytes())

    def resize(storage: Any, nbytes: int) -> Any:  # FSDP2 frees and refills weights like this
        if storage._cdata in mode.dataless:
            mode.dataless[storage._cdata] = nbytes
        else:
            torch._C.StorageBase.resize_(storage, nbytes)  # type: ignore[attr-defined]
        observer.resized(storage._cdata, nbytes)
        return storage

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.UntypedStorage, "size", size))
        stack.enter_context(patch.object(torch.UntypedStorage, "resize_", resize))
        stack.enter_context(mode)
        yield mode.like


@cache
def _zeros() -> Tensor:
    return torch.frombuffer(mmap.mmap(-1, 2 * _ZEROS), dtype=torch.uint8)


class _Dataless(TorchDispatchMode):
    # These outlast a recording, as its tensors may.
    dataless: ClassVar[dict[int, int]] = {}  # the size that each dataless storage is said to have
    _watched: ClassVar[dict[int, Any]] = {}
    _known_by_price: ClassVar[dict[Any, dict[Any, _Known | None]]] = {}

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._serial, self._address = observer, count(), _zeros().data_ptr()
        self._known = self._known_by_price.setdefault(observer.price, {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard costs time in every operator

    def like(self, tensor: Tensor) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self._watch(self._dataless_like(_as_meta(tensor)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE) is not None:  # DTensor is working out a placement
            return func(*args, **kwargs)
        if types and any(
            each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types
        ):
            return NotImplemented  # it comes back here with its local tensors
        if _may_copy(func):
            with self:
                return func.decompose(*args, **kwargs)
        if _moves_no_data(func):
            return func(*args, **kwargs)
        if func.namespace == "c10d":  # a fake group copies its input to its outputs
            return func(*_pytree.tree_map_only(Tensor, lambda t: t.new_empty(0), args), **kwargs)
        inputs: list[Tensor] = []
        form = func, _form(args, inputs), _form(kwargs.values(), inputs), *kwargs
        if kwargs.get("device") == _META or (inputs and inputs[0].is_meta):
            return func(*args, **kwargs)
        if form not in self._known:
            self._known[form] = self._learn(func, args, kwargs)
        known, keys = self._known[form], list(map(storage_key, inputs))
        if known is None or (known.small and self.dataless.keys().isdisjoint(keys)):
            result = self._compute(func, args, kwargs, inputs)
            made = [t for t in _tensors(result) if storage_key(t) not in keys]
            made = list(map(self._watch, made))
        else:
            made = []
            leaves = [self._make(func, args, each, inputs, made) for each in known.results]
            result = _pytree.tree_unflatten(leaves, known.tree) if known.tree else leaves[0]
        if known is not None:
            self._observer.ran(known.price, inputs, made)
        return result

    def _learn(self, func: Any, args: Any, kwargs: Any) -> _Known | None:
        """None if the result's form depends on values."""
        schema, name = func._schema, func.overloadpacket.__name__
        args, kwargs = _pytree.tree_map_only(Tensor, _as_meta, (args, kwargs))
        if any(each.name == "device" and each.kwarg_only for each in schema.arguments):
            kwargs = {**kwargs, "device": _META, "pin_memory": None}
        try:
            result = _on_meta(func, args, kwargs) if schema.returns else None
        except (NotImplementedError, RuntimeError):
            return None  # and if the arguments are wrong, the CPU's kernel says so
        inputs = _tensors((args, kwargs))
        keys = list(map(storage_key, inputs))
        leaves, tree = _pytree.tree_flatten(result)
        results = [
            _result(each, inputs, keys) if isinstance(each, Tensor) else each for each in leaves
        ]
        made = [each.like for each in results if isinstance(each, _Result) and each.source is None]
        given = {**{a.name: v for a, v in zip(schema.arguments, args, strict=False)}, **kwargs}
        changed = _tensors([given.get(a.name) for a in schema.arguments if a.is_write])
        read = [each for each in inputs if not any(each is other for other in changed)]
        small = all(each.nbytes <= _MOST_COMPUTED[each.is_floating_point()] for each in made)
        small &= not (name in _UNFILLED and made[0].is_floating_point() and made[0].numel() > 1)
        call = Call(name, args, kwargs, read, changed, made, func.overloadpacket)
        price = None if name in _UNFILLED else self._observer.price(call)
        return _Known(results, None if tree.is_leaf() else tree, price, small)

    def _compute(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        sizes = [t.untyped_storage().nbytes() for t in inputs if storage_key(t) in self.dataless]
        if sizes and (func._schema.is_mutable or max(sizes) > _ZEROS):
            _on_meta(func, *_pytree.tree_map_only(Tensor, _as_meta, (args, kwargs)))  # says why
            raise NotImplementedError(f"{func} needs values that are not computed here")
        return func(*args, **kwargs)

    def _make(
        self, func: Any, args: Any, form: Any, inputs: list[Tensor], made: list[Tensor]
    ) -> Any:
        if not isinstance(form, _Result):
            return form
        like = form.like
        if form.source is not None:
            source = inputs[form.source]
            offset = source.storage_offset() + like.storage_offset()
            return (
                source if form.is_source else source.as_strided(like.shape, like.stride(), offset)
            )
        if like.dtype == torch.int64 and like.nbytes <= _MOST_MADE_UP:
            tensor = torch.zeros_like(like, device=_CPU)
            if func.overloadpacket.__name__ in _CHOICES and like.numel():
                tensor.copy_(_even_choices(func, args, like))
        else:
            tensor = self._dataless_like(like)
        made.append(self._watch(tensor))
        return tensor

    def _dataless_like(self, like: Tensor) -> Tensor:
        nbytes = like.untyped_storage().nbytes()
        address = self._address + 64 * next(self._serial) % _ZEROS  # so that no two seem tied
        storage = torch._C._construct_storage_from_data_pointer(address, _CPU, nbytes)
        self.dataless[storage._cdata] = nbytes
        empty = torch.empty(0, dtype=like.dtype, device=_CPU)
        return empty.set_(storage, 0, like.shape, like.stride())

    def _watch(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._watched:
            self._watched[key] = weakref.ref(storage, lambda _: self._forget(key))
            self._observer.resized(key, storage.nbytes())
        return tensor

    def _forget(self, key: int) -> None:
        del self._watched[key]
        self.dataless.pop(key, None)
        self._observer.freed(key)


@cache
def _may_copy(func: Any) -> bool:
    """Such as `to` and `reshape`, which count as views. Only below autograd do they come whole."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return func.is_view and func.has_kernel_for_dispatch_key(composite)


@cache
def _moves_no_data(func: Any) -> bool:
    name = func.overloadpacket.__name__
    reshapes = func.is_view or torch.Tag.inplace_view in func.tags or name in _RESHAPES
    return reshapes or func.namespace in ("profiler", "prim") or name == "promote_types"


def _form(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """What a result's form can depend on. The tensors among `values` are added to `tensors`."""
    forms: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            forms.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            forms.append(_form(value, tensors))
        else:
            forms.append((type(value), value))
    return tuple(forms)


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in _pytree.tree_leaves(values) if isinstance(each, Tensor)]


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    if func is torch.ops.aten._grouped_mm.default:  # its meta kernel knows only bfloat16
        halves = [torch.empty_like(each, dtype=torch.bfloat16) for each in args[:2]]
        return func(*halves, *args[2:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


def _result(tensor: Tensor, inputs: list[Tensor], keys: list[int]) -> _Result:
    source = keys.index(key) if (key := storage_key(tensor)) in keys else None
    return _Result(tensor, source, source is not None and tensor is inputs[source])


def _even_choices(func: Any, args: Any, like: Tensor) -> Tensor:
    """Indices that pick every candidate equally often, as a balanced router does."""
    names = [each.name for each in func._schema.arguments]
    dim = dict(zip(names, args, strict=False)).get("dim")
    candidates = args[0].shape[-1 if dim is None else dim] if args[0].ndim else 1
    return torch.arange(math.prod(like.shape)).remainder_(candidates).view(like.shape)
