"""torchao's `NF4Tensor`, cut by rows and joined again with no bit changed.

A *block* of values shares a scaler, and a *group* of blocks shares the factor of its scalers. A
cut may fall inside either. Repeating a scaler for smaller blocks changes no value, so every shard
is a valid `NF4Tensor` of its rows, and where the cuts fall between groups it is FSDP2's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from fsdp_impl._torch import engine as internals
from fsdp_impl.layout import ShardLayout
from fsdp_impl.resting.wholes import own_part, whole_of

BY_ROW = ("quantized_data", "quantized_scalers", "quantization_factor")
SHARED = ("scaler_mean", "nf4")
_SPANS = "_fsdp_impl_nf4_spans"  # on a sharded parameter: the `Spans` of the whole


class Spans(NamedTuple):
    """How many values an element of each tensor in `BY_ROW` stands for."""

    byte: int
    block: int
    group: int

    @classmethod
    def of(cls, tensor: Any) -> Spans:
        """Those of an `NF4Tensor`."""
        return cls(2, tensor.block_size, tensor.block_size * tensor.scaler_block_size)

    @classmethod
    def of_whole(cls, param: Tensor) -> Spans:
        """Those that a parameter had before it was sharded."""
        return cls(*vars(param).get(_SPANS) or cls.of(internals.local_or_plain(param)))

    def dividing(self, numel: int) -> Spans:
        """The longest spans within these that allow a cut after every `numel` values."""
        return Spans(*(math.gcd(span, numel) for span in self))


def holds(tensor: Any) -> bool:
    """Whether it is an `NF4Tensor`, or a DTensor of them."""
    return type(internals.local_or_plain(tensor)).__name__ == "NF4Tensor"


def marks(param: Tensor) -> dict[str, Any]:
    """The attributes that the sharded parameter needs."""
    return {_SPANS: tuple(Spans.of_whole(param))} if holds(param) else {}


def has_rows(shape: Sequence[int]) -> bool:
    """Whether it is a matrix in which no byte lies across two rows. Others are not cut."""
    return len(shape) == 2 and shape[1] % 2 == 0


def dequantised(local: Any) -> Tensor:
    """The values of a tensor that is no DTensor, and may be an `NF4Tensor`."""
    return local.get_original_weight() if holds(local) else local


def to_rows(local: Any) -> dict[str, Tensor]:
    """The inner tensors, those of `BY_ROW` as matrices whose rows no mesh would change."""
    rows, width = local.shape if has_rows(local.shape) else (1, local.numel())
    new = Spans.of(local).dividing(width)
    parts = {name: getattr(local, name) for name in SHARED}
    flat = _resampled(vars(local), Spans.of(local), new)
    for name, part, span in zip(BY_ROW, flat, new, strict=True):
        parts[name] = part.view(rows, width // span)
    return parts


def from_rows(parts: Mapping[str, Tensor], like: Any, spans: Spans) -> Tensor:
    """The inverse of `to_rows`, for any of the rows of the whole that `like` is a part of."""
    rows, width = parts[BY_ROW[0]].size(0), 2 * parts[BY_ROW[0]].size(1)
    old = Spans(*(width // parts[name].size(1) for name in BY_ROW))
    shape = (rows, width) if has_rows(like.shape) else like.shape
    by_row = dict(zip(BY_ROW, _resampled(parts, old, spans), strict=True))
    return _build(like, {**parts, **by_row}, shape, spans)


def shard(whole: Any, layout: ShardLayout, rank: int) -> Tensor:
    """A copy of the rows of `whole` that `rank` owns."""
    spans = Spans.of(whole).dividing(layout.piece_numel)
    return cut(whole, lambda part: layout.shard(part, rank), spans)


def cut(whole: Any, take: Callable[[Tensor], Tensor], spans: Spans) -> Tensor:
    """A copy of the rows that `take` would pick from a matrix."""
    parts = to_rows(whole)
    parts = {n: (take(t) if n in BY_ROW else t).clone() for n, t in parts.items()}
    return from_rows(parts, whole, spans)


def own_rows(whole: Tensor, param: Any) -> Tensor:
    """What this rank holds of `param` once `whole`, quantised or not, has been copied into it.

    The scalers are centred on their mean over all rows, so a shard cannot be quantised alone.
    """
    local, spans = internals.local_or_plain(param), Spans.of_whole(param)
    sharded = isinstance(param, DTensor)
    if not (holds(whole) and (Spans.of(whole), whole.dtype) == (spans, param.dtype)):
        device = param.device_mesh.device_type if sharded else whole.device
        values = dequantised(whole).detach().to(device, param.dtype).contiguous()
        whole = local.from_tensor(values, spans.block, spans.group // spans.block)  # type: ignore[attr-defined]

    def take(part: Tensor) -> Tensor:
        return own_part(part, param.device_mesh, param.placements) if sharded else part

    return cut(whole, take, Spans.of(local))


def shard_like(value: Tensor, param: Any) -> Tensor:
    """What `load_state_dict` can copy into `param`, from a whole or shards of any kind."""
    give_memory(param)
    if isinstance(value, DTensor) and holds(value):
        return value
    local = own_rows(whole_of(value) if isinstance(value, DTensor) else value, param)
    return internals.wrap(
        local if param.is_meta else local.to(param.device), internals.spec_of(param)
    )


def give_memory(param: Tensor) -> None:
    """`empty_like` leaves the tensors of `SHARED` on the meta device."""
    local = internals.local_or_plain(param)
    for name in SHARED if holds(local) else ():
        if (part := getattr(local, name)).is_meta:
            setattr(local, name, torch.empty_like(part, device=local.device))


class Hooks:
    """In place of torchao's all-gather hooks, which need shards of one size."""

    def __init__(self, local: Any, layout: ShardLayout, whole: Spans) -> None:
        self._local, self._layout, self._whole = local, layout, whole
        self._spans, self.shape = Spans.of(local), None

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], None]:
        """The inner tensors, padded."""
        sizes = (self._layout.piece_numel // span for span in self._spans)
        parts = zip((getattr(self._local, name) for name in BY_ROW), sizes, strict=True)
        return [t if len(t) == size else pad(t, (0, size - len(t))) for t, size in parts], None

    def fsdp_post_all_gather(self, joined: Sequence[Tensor], *_: Any) -> tuple[Tensor, None]:
        """The tensor that was sharded."""
        given = zip(BY_ROW, joined, self._spans, strict=True)
        parts = {name: part[: self._layout.numel // span] for name, part, span in given}
        parts.update(zip(BY_ROW, _resampled(parts, self._spans, self._whole), strict=True))
        parts = {**vars(self._local), **parts}
        return _build(self._local, parts, self._layout.shape, self._whole), None


def _resampled(parts: Mapping[str, Tensor], old: Spans, new: Spans) -> list[Tensor]:
    flat = [parts[name].reshape(-1) for name in BY_ROW]
    for index, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after:
            common = math.gcd(before, after)
            fine = flat[index][:, None].expand(-1, before // common).reshape(-1)
            flat[index] = fine[:: after // common].contiguous()
    return flat


def _build(like: Any, parts: Mapping[str, Tensor], shape: Sequence[int], spans: Spans) -> Tensor:
    names, context = like.__tensor_flatten__()
    size, stride = torch.Size(shape), torch.empty(shape, device="meta").stride()
    changes = {"original_shape": size, "original_strides": stride, "storage_offset": 0}
    context.update(
        tensor_meta=replace(context["tensor_meta"], device=parts[BY_ROW[0]].device, **changes),
        block_size=spans.block,
        scaler_block_size=spans.group // spans.block,
        n_blocks=like.n_blocks * like.block_size // spans.block,  # of the whole, also in a shard
    )
    return like.__tensor_unflatten__({name: parts[name] for name in names}, context, size, stride)
