"""Wrapped weights, cut by rows and joined again with no bit changed.

Each class has a `Format`, which turns its inner tensors into *parts* that have a row for each row
of the weight. So cutting, all-gathering and saving a weight is doing that to its parts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.boxes import own_box
from fsdp_impl.errors import FSDPError
from fsdp_impl.layout import ShardLayout
from fsdp_impl.quantised import affine, nf4, trained_int8

SPANS = "_fsdp_impl_spans"  # on a sharded parameter and its aliases: the spans of the whole


class Format(Protocol):
    """How a class keeps its values. Its *spans* say how many of them share each kind of scale."""

    BY_ROW: tuple[str, ...]  # the parts that are cut; every shard has the others whole
    SHAPE_PART: str  # the key under which a checkpoint has the weight's shape
    DTYPE_PART: str  # a part that has the weight's dtype

    def has_rows(self, shape: Sequence[int]) -> bool:
        """Whether a weight of this shape can be cut. If not, its parts have one row."""

    def spans(self, tensor: Any) -> tuple[int, ...]:
        """Those of a tensor of the class."""

    def spans_of_shard(self, whole: Sequence[int], numel: int) -> tuple[int, ...]:
        """Spans within those of the whole that allow a cut after every `numel` values."""

    def to_rows(self, tensor: Any) -> dict[str, Tensor]:
        """The parts. A row of them is the same whichever shard it is taken from."""

    def from_rows(self, parts: Mapping[str, Tensor], like: Any, spans: Sequence[int]) -> Tensor:
        """The inverse of `to_rows`, for any rows of the weight that `like` is a shard of."""

    def values(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The dequantised rows. A checkpoint is read where torchao may not be installed."""

    def quantise(self, values: Tensor, like: Any, spans: Sequence[int]) -> Tensor:
        """`values` in the class of `like`."""


FORMATS: dict[str, Format] = {
    "NF4Tensor": nf4,
    "Int8Tensor": affine,
    "IntxUnpackedToInt8Tensor": affine,
    "Float8Tensor": affine,
    "Int8QuantizedTrainingLinearWeight": trained_int8,
}


def _class_name(tensor: Any) -> str:
    cls = type(internals.local_or_plain(tensor))
    return cls.__name__ if cls.__module__.startswith("torchao.") else ""


def is_wrapped(tensor: Any) -> bool:
    """Whether it is a wrapped weight, or a DTensor of them."""
    return _class_name(tensor) in FORMATS


def format_of(tensor: Any) -> Format:
    return FORMATS[_class_name(tensor)]


def check_format(name: str, local: Tensor, shard_dim: int | None) -> None:
    """Refuse a cut by columns, and the classes of torchao that have no `Format`."""
    if is_wrapped(local):
        if shard_dim:
            raise FSDPError(
                f"{name} is quantised, and can be cut only by rows. Have shard_placement_fn return "
                "None or Shard(0) for it."
            )
    elif hasattr(local, "tensor_data_names") and not hasattr(local, "fsdp_pre_all_gather"):
        raise FSDPError(
            f"{name} is a {type(local).__name__}, which cannot be sharded. Pass it in "
            f"ignored_params, or quantise it to one of {', '.join(FORMATS)}."
        )


def can_be_cut(param: Tensor) -> bool:
    """False for a wrapped weight that must stay whole."""
    return not is_wrapped(param) or format_of(param).has_rows(param.shape)


def keeps_dtype(param: Tensor) -> bool:
    """Whether it is a wrapped weight that a cast would dequantise or leave as it is."""
    return is_wrapped(param) and format_of(param) is not trained_int8


def marks(param: Tensor) -> dict[str, Any]:
    return {SPANS: spans_of_whole(param)} if is_wrapped(param) else {}


def spans_of_whole(param: Tensor) -> tuple[int, ...]:
    """Those that a parameter had before it was sharded."""
    return vars(param).get(SPANS) or format_of(param).spans(internals.local_or_plain(param))


def dequantised(local: Tensor) -> Tensor:
    """The values of a tensor that is no DTensor, and may be wrapped."""
    if not is_wrapped(local):
        return local
    if not local.numel():
        return torch.empty(local.shape, dtype=local.dtype, device=local.device)
    return format_of(local).values(format_of(local).to_rows(local)).view(local.shape)


def shard(whole: Tensor, layout: ShardLayout, rank: int) -> Tensor:
    """A contiguous copy of what `rank` owns of any tensor."""
    if not is_wrapped(whole):
        return layout.shard(whole, rank).clone(memory_format=torch.contiguous_format)
    spans = format_of(whole).spans_of_shard(spans_of_whole(whole), layout.piece_numel)
    rows = layout.rows(rank)
    return _cut(whole, slice(rows.start, rows.stop), whole, spans)


def _cut(whole: Tensor, rows: slice, like: Tensor, spans: Sequence[int]) -> Tensor:
    """A copy of some rows."""
    kind = format_of(whole)
    parts = kind.to_rows(whole)
    if kind.has_rows(whole.shape):
        parts.update({name: parts[name][rows] for name in parts.keys() & kind.BY_ROW})
    return kind.from_rows({name: part.clone() for name, part in parts.items()}, like, spans)


def own_rows(whole: Tensor, param: Any) -> Tensor:
    """What this rank holds of `param` once `whole`, quantised or not, has been copied into it.

    Scales may depend on all rows, so a shard cannot be quantised alone.
    """
    kind, local, spans = format_of(param), internals.local_or_plain(param), spans_of_whole(param)
    alike = type(whole) is type(local) and (kind.spans(whole), whole.dtype) == (spans, param.dtype)
    if not (alike and kind.to_rows(whole).keys() == kind.to_rows(local).keys()):
        device = param.device_mesh.device_type if isinstance(param, DTensor) else whole.device
        values = dequantised(whole).detach().to(device, param.dtype).contiguous()
        whole = kind.quantise(values, local, spans)
    return _cut(whole, own_box(param).index[0], local, kind.spans(local))


def shard_like(value: Tensor, param: Any) -> Tensor:
    """What `load_state_dict` can copy into a wrapped `param`, from a whole or wrapped shards."""
    give_memory(param)
    if isinstance(value, DTensor):
        return value
    local = own_rows(value, param)
    return internals.wrap(
        local if param.is_meta else local.to(param.device), internals.spec_of(param)
    )


def give_memory(param: Tensor) -> None:
    """`empty_like` leaves the parts that are not cut on the meta device."""
    if is_wrapped(local := internals.local_or_plain(param)):
        for name in local.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            if (part := getattr(local, name)).is_meta:
                setattr(local, name, torch.empty_like(part, device=local.device))


class GatherHooks:
    """The all-gather hooks of a wrapped shard. torchao has none, or ones that need even shards."""

    shape = None

    def __init__(self, local: Tensor, layout: ShardLayout, param: Tensor) -> None:
        self._local, self._layout, self._spans = local, layout, spans_of_whole(param)
        self._format = format_of(local)
        self._parts = self._format.to_rows(local)
        self._cut = [name for name in self._format.BY_ROW if name in self._parts]

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], None]:
        """The parts that are cut, padded."""
        parts = [self._parts[name] for name in self._cut]
        if missing := self._layout.piece_rows - len(self._local):
            parts = [torch.cat([t, t.new_zeros((missing, *t.shape[1:]))]) for t in parts]
        return parts, None

    def fsdp_post_all_gather(
        self, joined: Sequence[Tensor], _: None, dtype: torch.dtype
    ) -> tuple[Tensor, None]:
        """The tensor that was sharded, in the dtype of computing."""
        unpadded = (part[: len(part) - self._layout.missing_rows] for part in joined)
        parts = self._parts | dict(zip(self._cut, unpadded, strict=True))
        whole = self._format.from_rows(parts, self._local, self._spans)
        return whole if whole.dtype == dtype else whole.to(dtype), None
