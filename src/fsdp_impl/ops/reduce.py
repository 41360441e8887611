"""Turning every rank's whole gradients into each owner's shard of their sum."""

import math
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.custom import Collectives
from fsdp_impl.comm.hosts import HostTier
from fsdp_impl.comm.wire import Stages
from fsdp_impl.layout import Packing
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.ops.gradients import Pending
from fsdp_impl.precision import narrowest_exact

_itemsize = attrgetter("itemsize")


class Earlier(NamedTuple):
    """What unsynced backwards have left, by index in a `Reducer`. It is divided already."""

    columns: dict[int, Tensor]
    shards: dict[int, Tensor]


class Reducer:
    """Reduces the parameters of a bucket that `mask` picks. Its layout is worked out once."""

    def __init__(self, bucket: Bucket, mask: int) -> None:
        self.bucket, self.mask = bucket, mask
        self.params = [param for param in bucket.params if mask >> param.position & 1]
        self.dtensors = each.read(self.params, "dtensor")
        self._layouts = [param.layout for param in self.params]
        self._custom = bucket.kind.collectives or Collectives()
        self._packed_by_user = self._custom.prepare_input is not None
        compute, reduce = bucket.kind.compute, bucket.kind.reduce
        itemsize = min(compute.itemsize, reduce.itemsize)
        packing = bucket.transport.packing(self._layouts, itemsize, casts=reduce != compute)
        if self._packed_by_user:
            sizes = tuple(layout.piece_numel for layout in self._layouts)
            packing = Packing(tuple(range(len(sizes))), (), sizes)
        self._packing = packing
        self._sizes = [self._layouts[index].piece_numel for index in packing.alone]
        self._sizes += [packing.row_numel] * bool(packing.packed)
        self._shapes = [
            (len(param.layout.rows(param.rank)), *param.layout.wire_shape[1:])
            for param in self.params
        ]
        self._is_turned = any(layout.dim or not layout.shape for layout in self._layouts)

    def sum(
        self,
        gradients: list[Tensor | None],
        dtype: torch.dtype,
        divisor: float,
        target: Pending,
        tier: HostTier | None = None,
        earlier: Earlier | None = None,
    ) -> Stages[list[Tensor]]:
        """This rank's shards of the sum, or its columns if the `target` is `Pending.HOSTS`.

        It takes over `gradients`, where None means zeros. With a `tier` it takes two stages.
        """
        bucket, kind, transport = self.bucket, self.bucket.kind, self.bucket.transport
        reduce = kind.reduce if kind.reduce != kind.compute else dtype
        # Over the bus a gradient travels as it was reduced, and the host widens it.
        narrow = bool(bucket.bus) and target == Pending.NONE and not self._custom.hook
        is_alone = narrow and not (bucket.reduce_wire or bucket.replica_wires) and divisor == 1
        reduce = min(reduce, dtype, key=_itemsize) if is_alone else reduce
        padded = bool(tier) or not transport.adds_wide  # a collective takes only equal pieces
        messages = self._pack(gradients, transport.wire_dtype(dtype, reduce), padded)
        borrowed = len(self._packing.alone)  # these may still be autograd's tensors
        if messages[0].dtype == torch.float16 and not transport.adds_wide and divisor > 1:
            # A sum can overflow where its mean does not. A power of two changes no digit.
            early = 1 << math.ceil(math.log2(min(divisor, kind.mesh.size)))
            messages = [
                m / early if i < borrowed else m.div_(early) for i, m in enumerate(messages)
            ]
            divisor /= early
        wide = torch.promote_types(torch.promote_types(reduce, kind.gradient), torch.float32)
        if tier:
            pieces = yield from self._sum_within_host(tier, messages, wide)
            pieces, divisor = self._divide(pieces, divisor), 1
            if target == Pending.HOSTS:
                return self._packing.split([piece.to(bucket.column_dtype) for piece in pieces])
            pieces = self._add_earlier(pieces, earlier.columns) if earlier else pieces
            messages = [piece.to(kind.reduce).view(-1) for piece in pieces]
            del pieces
            pieces = yield from transport.scatter(tier.across, messages, self._sizes, wide)
        elif (wire := bucket.reduce_wire) is None:
            pieces = [
                m.to(m.dtype if is_alone else wide, copy=index < borrowed)
                for index, m in enumerate(messages)
            ]
        else:
            pieces = yield from transport.scatter(wire, messages, self._sizes, wide)
        del messages
        if earlier:
            summed_in = pieces[0].dtype
            pieces, divisor = self._add_earlier(self._divide(pieces, divisor), earlier.shards), 1
            pieces = [piece.to(summed_in) for piece in pieces] if bucket.replica_wires else pieces
        for wire in bucket.replica_wires if target == Pending.NONE else ():
            pieces = yield from transport.all_reduce(wire, pieces)
        pieces = self._divide(pieces, divisor, widen=not narrow)
        if target == Pending.NONE and self._custom.hook:
            yield from self._custom.call_hook(pieces)
        kept = min(kind.gradient, pieces[0].dtype, key=_itemsize) if narrow else kind.gradient
        return self._unpack(pieces, kept)

    def _sum_within_host(
        self, tier: HostTier, messages: list[Tensor], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        """This rank's column of each, with a row for each host. It empties `messages`."""
        sizes = [size for size in self._sizes for _ in range(tier.hosts)]
        transport = self.bucket.transport
        pieces = yield from transport.scatter(tier.within, tier.slices(messages), sizes, dtype)
        messages.clear()
        starts = range(0, len(pieces), tier.hosts)
        return [torch.stack(pieces[first : first + tier.hosts]) for first in starts]

    def _divide(self, pieces: list[Tensor], divisor: float, *, widen: bool = True) -> list[Tensor]:
        """A narrow dtype is divided in float32 anyway, so it is widened only if it stays so."""
        if divisor != 1:
            pieces = self._widened(pieces) if widen else pieces
            internals.divide_each(pieces, divisor)
        return pieces

    def _widened(self, pieces: list[Tensor]) -> list[Tensor]:
        gradient = self.bucket.kind.gradient
        return [piece.to(torch.promote_types(piece.dtype, gradient)) for piece in pieces]

    def _add_earlier(self, pieces: list[Tensor], terms: dict[int, Tensor]) -> list[Tensor]:
        """Add columns to columns, or shards to pieces, and let the `terms` go."""
        if terms:
            pieces = self._widened(pieces)
            rooms = each.pick(self._packing.split(pieces), terms)
            if pieces[0].ndim == 1:
                rooms = list(map(self._shard_in, each.pick(self.params, terms), rooms))
            internals.add_each(rooms, [*terms.values()])
            terms.clear()
        return pieces

    def _shard_in(self, param: ShardedParam, piece: Tensor) -> Tensor:
        if self._packed_by_user:  # each shard as it lies in memory
            return piece[: math.prod(shape := param.layout.shard_shape(param.rank))].view(shape)
        return param.layout.shard_in(piece, param.rank)

    def contributions(self, gradients: list[Tensor | None]) -> Stages[list[list[Tensor]]]:
        """For each data-parallel rank in order, its contribution to each of this rank's shards."""
        bucket, kind, transport = self.bucket, self.bucket.kind, self.bucket.transport
        dtype = narrowest_exact(kind.compute, kind.reduce)
        messages = self._pack(gradients, dtype, padded=not transport.adds_wide)
        if bucket.shard_wire is None:
            stacks = [message[None] for message in messages]
        else:
            stacks = yield from transport.collect(bucket.shard_wire, messages, self._sizes)
        del messages
        for wire in bucket.replica_wires:
            joined = [stack.new_empty(wire.size, *stack.shape) for stack in stacks]
            internals.copy_each([copies[wire.rank] for copies in joined], stacks)
            stacks = [copies.flatten(0, 1) for copies in joined]
            yield from bucket.base_transport.gather(wire, list(map(Tensor.flatten, joined)))
        rows = [stack.to(kind.gradient) for stack in stacks]
        return [self._unpack(list(pieces), kind.gradient) for pieces in zip(*rows, strict=True)]

    def _pack(
        self, gradients: list[Tensor | None], dtype: torch.dtype, padded: bool
    ) -> list[Tensor]:
        """A large gradient is sent from where autograd left it. The packed message comes last."""
        packing, device = self._packing, self.bucket.device
        like = next((g.dtype for g in gradients if g is not None), dtype)
        wholes: list[Any] = [*gradients]
        gradients.clear()
        for index in compress(range(len(wholes)), map(is_, wholes, repeat(None))):
            wholes[index] = torch.zeros(self._layouts[index].shape, dtype=like, device=device)
        if self._packed_by_user:
            return [self._have_packed(wholes, dtype)]
        messages = []
        for index in packing.alone:  # one at a time, so that each copy frees its original
            layout = self._layouts[index]
            size = layout.padded_numel if padded else layout.numel
            wholes[index] = _as_message(layout.to_wire(wholes[index]).view(-1), size, dtype)
            messages.append(wholes[index])
        if packing.packed:
            rows = self._packed_message(dtype).view(world := self._layouts[0].world, -1)
            for run in packing.runs:
                run.write_wholes(torch.stack(each.pick(wholes, run.members)), rows)
            if not packing.runs:
                turned = [self._layouts[index].to_wire(wholes[index]) for index in packing.packed]
                if packing.padding:
                    turned.append(turned[0].new_zeros(world, packing.padding))
                internals.interleave(turned, rows)  # one kernel, which also casts
            messages.append(rows.view(-1))
        return messages

    def _have_packed(self, wholes: list[Tensor], dtype: torch.dtype) -> Tensor:
        dims, world = [layout.dim for layout in self._layouts], self._layouts[0].world
        fill = self._custom.prepare_input(wholes, shard_dims=dims, world_size=world)
        fill(message := self._packed_message(dtype))
        return message

    def _packed_message(self, dtype: torch.dtype) -> Tensor:
        bucket, numel = self.bucket, self._layouts[0].world * self._packing.row_numel
        if (wire := bucket.reduce_wire) is None:
            return torch.empty(numel, dtype=dtype, device=bucket.device)
        return bucket.transport.scatter_buffer(wire, numel, dtype, bucket.device)

    def _unpack(self, pieces: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The shards."""
        packing, shapes = self._packing, self._shapes
        pieces = [piece.to(dtype) for piece in pieces]
        flat = {i: p[: math.prod(shapes[i])] for i, p in zip(packing.alone, pieces, strict=False)}
        shards = {index: piece.view(shapes[index]) for index, piece in flat.items()}
        if packing.packed and not packing.runs:
            cuts = pieces[-1].unsafe_split_with_sizes([*packing.piece_sizes, packing.padding])
            if self._packed_by_user:
                return list(map(self._shard_in, self.params, cuts))
            # Shrinking drops the padding, and makes no second tensor as a view would.
            shrunk = map(Tensor.resize_, cuts, each.pick(shapes, packing.packed))
            shards.update(zip(packing.packed, shrunk, strict=True))
        if self._is_turned:
            shards = {i: self._layouts[i].from_wire(shard) for i, shard in shards.items()}
        for run in packing.runs:
            stack = run.shards(pieces[-1], self.params[0].rank).contiguous()
            cuts = stack.flatten(0, 1).unsafe_split_with_sizes([stack.size(1)] * len(stack))
            shards.update(zip(run.members, cuts, strict=True))
        return each.pick(shards, range(len(shapes)))


def _as_message(flat: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Cast and padded in one copy, or none."""
    if size == flat.numel():
        return flat.to(dtype).resolve_conj()
    message = flat.new_empty(size, dtype=dtype)
    message[: flat.numel()], message[flat.numel() :] = flat, 0
    return message
