"""Wires that watch or misbehave, and the settings that a test's rank shards with."""

from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from fsdp_impl._torch.engine import as_bytes
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.settings import Sizes, using
from fsdp_impl.comm.wire import Wire
from fsdp_impl.model.unit import unit_of

_while_the_rank_lives = ExitStack()
_logs = []
_crossings = []
_outstanding = set()


def use(**settings):
    """Change the engine's `Settings` for all that this rank shards from now on."""
    _while_the_rank_lives.enter_context(using(**settings))


def sizes_of(sizes=None, **others):
    """(alone, merge, keep) in bytes. Small ones send tiny models down the paths of large ones."""
    if sizes is None:
        return Sizes(**others)
    alone, merge, keep = sizes
    return Sizes(alone, alone // 2, merge, keep, split=4 * merge)._replace(**others)


def use_sizes(sizes=None, **others):
    use(sizes=sizes_of(sizes, **others))


def channel_of(model):
    return Channel.of(unit_of(model).mesh)


@contextmanager
def recording():
    """Yields a list that gets (primitive, bytes of each tensor) for each use of a `WatchedWire`."""
    _logs.append(log := [])
    try:
        yield log
    finally:
        _logs.pop()


@contextmanager
def crossing(host_of):
    """Yields a list that gets the bytes which this rank sends to other hosts, as on a ring."""
    _crossings.append((host_of, sent := []))
    try:
        yield sent
    finally:
        _crossings.pop()


def outstanding():
    """How many operations of a `HostileWire` have not been waited for."""
    return len(_outstanding)


class WatchedWire(Wire):
    """The real wire, with `recording`. The `ranks` fixture makes it the default."""

    def exchange(self, sends, receives):
        _note("exchange", [tensor for _, tensor in sends])
        for peer, tensor in sends:
            self._note_sent(peer, tensor.nbytes)
        return super().exchange(sends, receives)

    def all_gather(self, wholes):
        _note("all_gather", wholes)
        self._note_ring(wholes)
        return super().all_gather(wholes)

    def reduce_scatter(self, pieces, wholes):
        _note("reduce_scatter", wholes)
        self._note_ring(wholes)
        return super().reduce_scatter(pieces, wholes)

    def all_reduce(self, tensors):
        _note("all_reduce", tensors)
        self._note_ring([*tensors, *tensors])
        return super().all_reduce(tensors)

    def all_to_all(self, outputs, inputs, *sizes):
        _note("all_to_all", inputs)
        for peer in range(self.size):
            self._note_sent(peer, sum(tensor.nbytes for tensor in inputs) / self.size)
        return super().all_to_all(outputs, inputs, *sizes)

    def _note_ring(self, tensors):
        nbytes = sum(tensor.nbytes for tensor in tensors) * (self.size - 1) / self.size
        self._note_sent((self.rank + 1) % self.size, nbytes)

    def _note_sent(self, peer, nbytes):
        for host_of, sent in _crossings:
            if host_of(dist.get_global_rank(self.group, peer)) != host_of(dist.get_rank()):
                sent.append(nbytes)


def _note(primitive, tensors):
    for log in _logs:
        log.append((primitive, [tensor.nbytes for tensor in tensors]))


class HostileWire(WatchedWire):
    """A wire on which every race that a GPU could lose is lost for sure.

    Results arrive only when they are waited for. Until then their buffers hold NaN, and a buffer
    that is being sent must not change.
    """

    def exchange(self, sends, receives):
        inputs, outputs = _doubles(t for _, t in sends), _doubles(t for _, t in receives)
        works = super().exchange(
            [(peer, ours) for (peer, _), ours in zip(sends, _ours(inputs), strict=True)],
            [(peer, ours) for (peer, _), ours in zip(receives, _ours(outputs), strict=True)],
        )
        return [_Late(works, inputs, outputs)]

    def all_gather(self, wholes):
        outputs = _doubles(wholes)
        return [_Late(super().all_gather(_ours(outputs)), [], outputs)]

    def reduce_scatter(self, pieces, wholes):
        inputs, outputs = _doubles(wholes), _doubles(pieces)
        return [_Late(super().reduce_scatter(_ours(outputs), _ours(inputs)), inputs, outputs)]

    def all_reduce(self, tensors):
        outputs = _doubles(tensors)
        return [_Late(super().all_reduce(_ours(outputs)), [], outputs)]

    def all_to_all(self, outputs, inputs, *sizes):
        inputs, outputs = _doubles(inputs), _doubles(outputs)
        return [_Late(super().all_to_all(_ours(outputs), _ours(inputs), *sizes), inputs, outputs)]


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
