"""Tensor subclasses that choose what is gathered, by `fsdp_pre_all_gather` and its partner."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fsdp_impl import quantised
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.precision import torch_policy


class Extension:
    """One gather of one such parameter."""

    def __init__(self, param: ShardedParam, dtype: torch.dtype) -> None:
        self.param, self._dtype = param, dtype
        self._local: Any = param.local
        if param.unit.offload:
            self._local = self._local.to(param.device, non_blocking=True)
        if quantised.is_wrapped(self._local):
            self._local = quantised.GatherHooks(self._local, param.layout, param.dtensor)
        elif _argument_count(self._local) == 1:  # not told the whole size, it cannot pad
            self._local = _padded(self._local, param.layout.piece_rows)
        pieces, self._metadata = self._local.fsdp_pre_all_gather(*self._arguments())
        self._joined = [self._make_room(piece) for piece in pieces]
        self.messages = [joined.view(-1) for joined in self._joined]

    def whole(self) -> Tensor:
        """The gathered tensor, once the `messages` are in."""
        joined = tuple(self._joined)
        whole, _ = self._local.fsdp_post_all_gather(joined, self._metadata, self._dtype)
        shape = self.param.layout.shape
        return whole if whole.shape == shape else whole.as_strided(shape, _strides(shape), 0)

    def _arguments(self) -> tuple[Any, ...]:
        unit, shape = self.param.unit, self.param.layout.shape
        if _argument_count(self._local) == 1:
            return (self.param.mesh.shard_mesh,)
        mesh, module = self.param.mesh.shard_mesh, self.param.module
        return mesh, torch.Size(shape), _strides(shape), module, torch_policy(unit.precision)

    def _make_room(self, piece: Tensor) -> Tensor:
        piece = torch.atleast_1d(piece)
        rows = piece.size(0)
        if piece.shape == self._local.shape and piece.shape != (1,):  # that may be a scale
            rows = self.param.layout.piece_rows  # the hook has left the padding to us
        shape = (self.param.layout.world * rows, *piece.shape[1:])
        # A piece may be a wrapper subclass, which has no memory to receive into.
        joined = torch.zeros(shape, dtype=piece.dtype, device=self.param.device)
        joined.narrow(0, self.param.rank * rows, piece.size(0)).copy_(piece)
        return joined


def _padded(local: Tensor, rows: int) -> Tensor:
    if local.ndim == 0 or local.size(0) == rows:
        return local
    padded = local.new_zeros((rows, *local.shape[1:]))
    padded.narrow(0, 0, local.size(0)).copy_(local)
    return padded


def _argument_count(local: Any) -> int:
    return len(inspect.signature(local.fsdp_pre_all_gather).parameters)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()
