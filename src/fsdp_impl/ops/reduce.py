"""Turning every rank's whole gradients into each owner's shard of their sum."""

import math
from itertools import compress, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm import direct
from fsdp_impl.comm.custom import Collectives
from fsdp_impl.comm.transport import Transport
from fsdp_impl.comm.wire import Stages
from fsdp_impl.layout import Packing
from fsdp_impl.model.bucket import Bucket


class Reducer:
    """Reduces the parameters of a bucket that `mask` picks. Its layout is worked out once."""

    def __init__(self, bucket: Bucket, mask: int) -> None:
        self.bucket, self.mask = bucket, mask
        self.params = [param for param in bucket.params if mask >> param.position & 1]
        self.dtensors = each.read(self.params, "dtensor")
        self._layouts = [param.layout for param in self.params]
        self._custom = bucket.kind.collectives or Collectives()
        self._packed_by_user = self._custom.prepare_input is not None
        packing = Packing.of(self._layouts, bucket.alone_numel, bucket.messages)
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
        self._cuts = []  # of the packed row: a shard, its padding, the next shard, ...
        for index, size in zip(packing.packed, packing.piece_sizes, strict=True):
            self._cuts += [numel := math.prod(self._shapes[index]), size - numel]

    def sum(
        self,
        gradients: list[Tensor | None],
        transport: Transport,
        dtype: torch.dtype,
        divisor: float,
        *,
        across_replicas: bool,
    ) -> Stages[list[Tensor]]:
        """This rank's shards of the sum. It takes over `gradients`, where None means zeros."""
        bucket, kind = self.bucket, self.bucket.kind
        reduce = kind.reduce if kind.reduce != kind.compute else dtype
        padded = not transport.adds_wide  # a backend that adds takes only equal pieces
        messages = self._pack(gradients, transport.wire_dtype(dtype, reduce), padded=padded)
        if messages[0].dtype == torch.float16 and not transport.adds_wide and divisor > 1:
            # A sum can overflow where its mean does not. A power of two changes no digit.
            early = 1 << math.ceil(math.log2(min(divisor, kind.mesh.size)))
            messages, divisor = [message / early for message in messages], divisor / early
        wide = torch.promote_types(torch.promote_types(reduce, kind.gradient), torch.float32)
        if (wire := bucket.reduce_wire) is None:
            borrowed = len(self._packing.alone)  # those are still autograd's tensors
            pieces = [m.to(wide, copy=index < borrowed) for index, m in enumerate(messages)]
        else:
            pieces = yield from transport.scatter(wire, messages, self._sizes, wide)
        del messages
        for wire in bucket.replica_wires if across_replicas else ():
            pieces = yield from transport.all_reduce(wire, pieces)
        if divisor != 1:
            pieces = [piece.to(wide).div_(divisor) for piece in pieces]
        if across_replicas:
            yield from self._custom.call_hook(pieces)
        return self._unpack(pieces)

    def contributions(self, gradients: list[Tensor | None]) -> Stages[list[list[Tensor]]]:
        """For each data-parallel rank in order, its contribution to each of this rank's shards."""
        bucket, kind = self.bucket, self.bucket.kind
        messages = self._pack(gradients, direct.Direct().wire_dtype(kind.compute, kind.reduce))
        if bucket.shard_wire is None:
            by_message = [[message] for message in messages]
        else:
            by_message = yield from direct.collect(bucket.shard_wire, messages, self._sizes)
        for wire in bucket.replica_wires:
            stacks = [torch.stack(pieces) for pieces in by_message]
            copies = yield from direct.swap(wire, [stack.view(-1) for stack in stacks])
            by_message = [
                [piece for copy in ranks for piece in copy.view(stack.shape)]
                for stack, ranks in zip(stacks, copies, strict=True)
            ]
        return [self._unpack(list(pieces)) for pieces in zip(*by_message, strict=True)]

    def _pack(
        self, gradients: list[Tensor | None], dtype: torch.dtype, *, padded: bool = False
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
            shape = (self._layouts[0].world, packing.row_numel)
            rows = torch.empty(shape, dtype=dtype, device=device)
            for run in packing.runs:
                run.write_wholes(torch.stack(each.pick(wholes, run.members)), rows)
            if not packing.runs:
                turned = [self._layouts[index].to_wire(wholes[index]) for index in packing.packed]
                internals.interleave(turned, rows)
            messages.append(rows.view(-1))
        return messages

    def _have_packed(self, wholes: list[Tensor], dtype: torch.dtype) -> Tensor:
        layouts, device, world = self._layouts, self.bucket.device, self._layouts[0].world
        dims = [layout.dim for layout in layouts]
        fill = self._custom.prepare_input(wholes, shard_dims=dims, world_size=world)
        fill(message := torch.empty(world * self._packing.row_numel, dtype=dtype, device=device))
        return message

    def _unpack(self, pieces: list[Tensor]) -> list[Tensor]:
        """The shards, in the dtype of `.grad`."""
        packing, shapes, kind = self._packing, self._shapes, self.bucket.kind
        pieces = [piece.to(kind.gradient) for piece in pieces]
        flat = {i: p[: math.prod(shapes[i])] for i, p in zip(packing.alone, pieces, strict=False)}
        if packing.packed and not packing.runs:
            cuts = pieces[-1].unsafe_split_with_sizes(self._cuts)
            flat.update(zip(packing.packed, cuts[::2], strict=True))
        if self._packed_by_user:  # each shard as it lies in memory
            return [flat[i].view(p.layout.shard_shape(p.rank)) for i, p in enumerate(self.params)]
        shards = {i: self._layouts[i].from_wire(piece.view(shapes[i])) for i, piece in flat.items()}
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
