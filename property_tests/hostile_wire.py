"""A wire on which every race that a GPU could lose is lost for sure.

Results arrive only when they are waited for. Until then their buffers hold NaN, and a buffer that
is being sent must not change.
"""

import torch

from fsdp_impl._torch.engine import as_bytes
from fsdp_impl.comm import tuning
from fsdp_impl.comm.wire import Wire

_REAL = {
    name: getattr(Wire, name) for name in ("exchange", "all_gather", "reduce_scatter", "all_reduce")
}
_DEFAULT_SIZES = (tuning.ALONE_BYTES, tuning.MERGE_BYTES, tuning.KEEP_BYTES)
_outstanding = set()


def install():
    """Call it on each rank."""
    Wire.exchange, Wire.all_gather = _exchange, _all_gather
    Wire.reduce_scatter, Wire.all_reduce = _reduce_scatter, _all_reduce


def outstanding():
    """How many launched operations have not been waited for."""
    return len(_outstanding)


def set_sizes(sizes=None):
    """(alone, merge, keep) in bytes. Small ones send tiny models down the paths of large ones."""
    tuning.ALONE_BYTES, tuning.MERGE_BYTES, tuning.KEEP_BYTES = sizes or _DEFAULT_SIZES
    tuning.SPLIT_BYTES = 4 * tuning.MERGE_BYTES


class _Late:
    def __init__(self, works, inputs, outputs):
        """`inputs` and `outputs` pair the engine's tensors with the copies that really travel."""
        self._works, self._inputs, self._outputs = works, inputs, outputs
        for theirs, _ in outputs:
            _bytes(theirs).fill_(0xFF)  # NaN in every floating-point format
        _outstanding.add(self)

    def wait(self):
        _outstanding.discard(self)
        for work in self._works:
            work.wait()
        for theirs, ours in self._inputs:
            assert torch.equal(_bytes(theirs), _bytes(ours)), "changed while it was being sent"
        for theirs, ours in self._outputs:
            assert _bytes(theirs).eq(0xFF).all(), "written to while it was being received"
            _bytes(theirs).copy_(_bytes(ours))


def _bytes(tensor):
    return as_bytes(tensor.data) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


def _doubles(tensors):
    return [(tensor, tensor.clone()) for tensor in tensors]


def _ours(pairs):
    return [ours for _, ours in pairs]


def _exchange(wire, sends, receives):
    inputs, outputs = _doubles(t for _, t in sends), _doubles(t for _, t in receives)
    works = _REAL["exchange"](
        wire,
        [(peer, ours) for (peer, _), ours in zip(sends, _ours(inputs), strict=True)],
        [(peer, ours) for (peer, _), ours in zip(receives, _ours(outputs), strict=True)],
    )
    return [_Late(works, inputs, outputs)]


def _all_gather(wire, wholes):
    outputs = _doubles(wholes)
    return [_Late(_REAL["all_gather"](wire, _ours(outputs)), [], outputs)]


def _reduce_scatter(wire, pieces, wholes):
    inputs, outputs = _doubles(wholes), _doubles(pieces)
    return [_Late(_REAL["reduce_scatter"](wire, _ours(outputs), _ours(inputs)), inputs, outputs)]


def _all_reduce(wire, tensors):
    outputs = _doubles(tensors)
    return [_Late(_REAL["all_reduce"](wire, _ours(outputs)), [], outputs)]
