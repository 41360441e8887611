"""Turning every rank's whole gradients into each owner's shard of their sum."""

import math

import torch
from torch import Tensor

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
        self.bucket = bucket
        self.params = [param for param in bucket.params if mask >> param.position & 1]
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
        wide = torch.promote_types(torch.promote_types(reduce, kind.stored), torch.float32)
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
                [piece for copy in each for piece in copy.view(stack.shape)]
                for stack, each in zip(stacks, copies, strict=True)
            ]
        return [self._unpack(list(pieces)) for pieces in zip(*by_message, strict=True)]

    def _pack(
        self, gradients: list[Tensor | None], dtype: torch.dtype, *, padded: bool = False
    ) -> list[Tensor]:
        """A large gradient is sent from where autograd left it. The packed message comes last."""
        packing, device = self._packing, self.bucket.device
        like = next((g.dtype for g in gradients if g is not None), dtype)
        if self._packed_by_user:
            return [self._have_packed(gradients, like, dtype)]
        wholes = [
            torch.zeros(layout.wire_shape, dtype=like, device=device)
            if gradient is None
            else layout.to_wire(gradient)
            for gradient, layout in zip(gradients, self._layouts, strict=True)
        ]
        gradients.clear()
        messages = []
        for index in packing.alone:  # one at a time, so that each copy frees its original
            layout, whole = self._layouts[index], wholes[index].view(-1)
            size = layout.piece_numel * layout.world if padded else layout.numel
            messages.append(whole := _as_message(whole, size, dtype))
            wholes[index] = whole
        if packing.packed:
            shape = (self._layouts[0].world, packing.row_numel)
            rows = torch.empty(shape, dtype=dtype, device=device)
            internals.interleave([wholes[index] for index in packing.packed], rows)
            messages.append(rows.view(-1))
        return messages

    def _have_packed(
        self, gradients: list[Tensor | None], like: torch.dtype, dtype: torch.dtype
    ) -> Tensor:
        layouts, device, world = self._layouts, self.bucket.device, self._layouts[0].world
        wholes = [
            torch.zeros(layout.shape, dtype=like, device=device) if gradient is None else gradient
            for gradient, layout in zip(gradients, layouts, strict=True)
        ]
        gradients.clear()
        dims = [layout.dim for layout in layouts]
        fill = self._custom.prepare_input(wholes, shard_dims=dims, world_size=world)
        fill(message := torch.empty(world * self._packing.row_numel, dtype=dtype, device=device))
        return message

    def _unpack(self, pieces: list[Tensor]) -> list[Tensor]:
        """The shards, in the dtype of their parameters."""
        packing, shapes, kind = self._packing, self._shapes, self.bucket.kind
        pieces = [piece.to(kind.stored) for piece in pieces]
        flat = {i: p[: math.prod(shapes[i])] for i, p in zip(packing.alone, pieces, strict=False)}
        if packing.packed:
            cuts = pieces[-1].unsafe_split_with_sizes(self._cuts)
            flat.update(zip(packing.packed, cuts[::2], strict=True))
        if self._packed_by_user:  # each shard as it lies in memory
            return [flat[i].view(p.layout.shard_shape(p.rank)) for i, p in enumerate(self.params)]
        return [layout.from_wire(flat[i].view(shapes[i])) for i, layout in enumerate(self._layouts)]


def _as_message(flat: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Cast and padded in one copy, or none."""
    if size == flat.numel():
        return flat.to(dtype).resolve_conj()
    message = flat.new_empty(size, dtype=dtype)
    message[: flat.numel()], message[flat.numel() :] = flat, 0
    return message
