"""Records what an unchanged engine issues, as the first rank of a mesh that need not exist.

The CPU stands in for a GPU: its tensors are dataless, and its streams, events and collectives only
write to the trace. That changes the whole process, so a recording is made in one of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain, count
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.engine import storage_key
from fsdp_impl.comm.buffers import Memory
from fsdp_impl.comm.bus import HostBus, Transfer
from fsdp_impl.comm.settings import using
from fsdp_impl.comm.wire import Message, Wire, Work
from fsdp_impl.harness._torch.dataless import dataless_tensors
from fsdp_impl.harness._torch.rehearsal import collectives_given_to, fused_as_on_a_gpu
from fsdp_impl.harness.timeline import trace
from fsdp_impl.harness.timeline.hardware import H100S, Cluster
from fsdp_impl.harness.timeline.kernels import cost_of
from fsdp_impl.harness.timeline.trace import Block, Cost, Entry, Group

_COPIES = {"_to_copy", "clone", "constant_pad_nd", "cat", "div", "add"}
_COPIES_INTO = {"_chunk_cat", "chunk_cat", "split_with_sizes_copy"}
_NEVER_RECORDED = -1


@contextmanager
def recording(cluster: Cluster = H100S) -> Iterator[Recorder]:
    """Make the model inside, give it to `Recorder.make_dataless`, and then shard it.

    The engine is shown the cluster's hosts and its GPU's memory. It never asks for a speed.
    """
    recorder = Recorder(cluster.gpu.memory)
    streams = {
        "Stream": partial(_Stream, recorder),
        "Event": partial(_Event, recorder),
        "stream": recorder.on,
        "current_stream": lambda device=None: recorder.stream,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cpu, **streams))  # type: ignore[call-overload]
        stack.enter_context(collectives_given_to(recorder.launch))
        stack.enter_context(fused_as_on_a_gpu())
        stack.enter_context(using(wire=partial(_Wire, recorder), allocate=_allocate))
        stack.enter_context(using(host_of=cluster.host_of, memory=recorder.memory))
        stack.enter_context(using(bus=cache(partial(_Bus, recorder))))
        recorder.like = stack.enter_context(dataless_tensors(recorder))
        yield recorder


class Recorder:
    """Writes the trace, and works out what each block of memory holds."""

    like: Callable[[Tensor], Tensor]
    price = staticmethod(cost_of)

    def __init__(self, gpu_memory: int) -> None:
        self.entries: list[Entry] = []
        self.numbers = count(trace.COMPUTE)  # of streams and events
        self.stream = _Stream(self)
        self.making = trace.ACTIVATIONS  # the kind of new blocks, unless they prove to be another
        self._place = trace.DEVICE  # of new blocks
        self.vocabulary = 0  # tensors of this width are logits
        self._gpu_memory, self._in_use, self._peak = gpu_memory, 0, 0
        self._blocks: dict[int, Block] = {}
        self._groups: dict[str, tuple[Group, _Stream]] = {}
        self._readers: dict[Block, set[_Stream]] = defaultdict(set)  # as `record_stream` notes

    def make_dataless(self, model: nn.Module) -> None:
        """Bring a model from the meta device, with dataless parameters and zeros elsewhere."""
        for param in model.parameters():  # unlike `model.to`, swapping keeps ties
            torch.utils.swap_tensors(param, nn.Parameter(self.like(param), param.requires_grad))
        for module in model.modules():
            for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
                if isinstance(value, Tensor):
                    made = torch.zeros(value.shape, dtype=value.dtype) if value.is_meta else value
                    setattr(module, name, made.clone())

    def start(self) -> list[Entry]:
        """Begin a new trace, with the memory that is held now. It grows until the next begins."""
        self.entries = [trace.Resize(block, block.nbytes) for block in self._blocks.values()]
        return self.entries

    def memory(self, device: torch.device) -> Memory:
        """What the GPU's allocator would say now."""
        return Memory(self._gpu_memory, self._in_use, self._peak, total=self._gpu_memory)

    def mark(self, name: str) -> None:
        """Name the part of the step that begins now."""
        self.entries.append(trace.Mark(name))

    def label(self, values: Iterable[Any], kind: str) -> None:
        """Say what the tensors among `values` hold."""
        _relabel(self._blocks_of(_locals_of(values)), kind)

    def put_on_host(self, values: Iterable[Any], place: str = trace.PAGEABLE) -> None:
        """Say that the tensors among `values` are offloaded. What is computed from them is, too."""
        for block in self._blocks_of(_locals_of(values)):
            self._in_use -= block.nbytes * (block.place == trace.DEVICE)
            block.place = place

    def empty_like(self, tensor: Tensor, place: str, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor in new memory there."""
        with patch.object(self, "_place", place):
            return torch.empty_like(tensor, dtype=dtype)

    def cross_bus(self, tensor: Tensor, *, blocking: bool) -> Tensor:
        """A copy of `tensor` on the other side, by the current stream."""
        is_here = any(block.place != trace.DEVICE for block in self._blocks_of([tensor]))
        room = self.empty_like(tensor, trace.DEVICE if is_here else trace.PINNED)
        self.note_copies([tensor], to_host=not is_here)
        if blocking:
            self.put_on_host([] if is_here else [room])
            self.stream.record_event().synchronize()
        return room

    def note_copies(self, tensors: Sequence[Tensor], *, to_host: bool) -> None:
        """Have the current stream send `tensors` over the bus."""
        self.put_on_host(() if to_host else tensors, trace.PINNED)
        self.entries += (trace.Copy(self.stream.number, to_host, t.nbytes) for t in tensors)

    @contextmanager
    def on(self, stream: _Stream) -> Iterator[None]:
        """Make `stream` the current one."""
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def launch(
        self, kind: str, group: Any, wholes: list[Tensor], held: list[Tensor], is_async: bool
    ) -> Work | None:
        """Note a collective, with the bytes that each rank of a ring sends."""
        size, laps = group.size(), 2 if kind == "all-reduce" else 1
        sizes = tuple(laps * each.nbytes * (size - 1) // size for each in wholes)
        holds = {"all-gather": trace.GATHERED, "reduce-scatter": trace.GRADIENTS}.get(kind)
        if holds is not None:
            _relabel(self._blocks_of(held), holds)
        named, stream = self._group(group)
        if not is_async:
            self.entries.append(trace.Collective(self.stream.number, kind, named, sizes))
            return None
        # As in torch's NCCL backend, it runs on its group's stream, and holds its tensors.
        stream.wait_stream(self.stream)
        self.entries.append(trace.Collective(stream.number, kind, named, sizes))
        return _Work(stream.record_event(), held)

    def send_and_receive(self, group: Any, sent: list[Tensor], received: list[Tensor]) -> Work:
        """Unlike a collective it holds no tensors, but calls `record_stream` on them."""
        named, stream = self._group(group)
        for block in self._blocks_of([*sent, *received]):
            self._readers[block].add(stream)
        stream.wait_stream(self.stream)
        sizes = (*(tensor.nbytes for tensor in sent), *[0] * len(received))
        self.entries.append(trace.Collective(stream.number, "exchange", named, sizes))
        return _Work(stream.record_event(), ())

    def ran(self, price: Cost | None, inputs: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        """Note a kernel, and what it shows of the tensors that it made."""
        if price is None:
            return
        if any(block.place != trace.DEVICE for block in self._blocks_of(inputs)):
            self.put_on_host(made)
            return self.entries.append(trace.Kernel(trace.HOST, price))
        self.entries.append(trace.Kernel(self.stream.number, price))
        if price.name in _COPIES_INTO:
            self._follow_packing(price.name, self._blocks_of(inputs))
        for tensor in made if self.making == trace.ACTIVATIONS else ():
            block = self._blocks[storage_key(tensor)]
            if tensor.ndim > 1 and tensor.size(-1) == self.vocabulary:
                block.kind = trace.LOGITS
            if price.name in _COPIES:
                block.copy_of = tuple(self._blocks_of(inputs))

    def resized(self, key: int, nbytes: int) -> None:
        """Note that a storage has `nbytes` now."""
        if (block := self._blocks.get(key)) is None:
            block = self._blocks[key] = Block(self.making, place=self._place)
        self.entries.append(trace.Resize(block, nbytes - block.nbytes))
        self._in_use += (nbytes - block.nbytes) * (block.place == trace.DEVICE)
        self._peak = max(self._peak, self._in_use)
        block.nbytes = nbytes

    def freed(self, key: int) -> None:
        """Note that a storage is gone."""
        block = self._blocks.pop(key)
        events = tuple(stream.record_event().number for stream in self._readers.pop(block, ()))
        self.entries.append(trace.Resize(block, -block.nbytes, reusable_after=events))
        self._in_use -= block.nbytes * (block.place == trace.DEVICE)
        block.nbytes = 0

    def _group(self, group: Any) -> tuple[Group, _Stream]:
        if group.group_name not in self._groups:
            first, second, *_ = (*dist.get_process_group_ranks(group), 1)
            named = Group(group.group_name, group.size(), second - first)
            self._groups[group.group_name] = named, _Stream(self)
        return self._groups[group.group_name]

    def _blocks_of(self, tensors: Iterable[Tensor]) -> list[Block]:
        return [block for t in tensors if (block := self._blocks.get(storage_key(t))) is not None]

    @staticmethod
    def _follow_packing(name: str, blocks: list[Block]) -> None:
        if name != "split_with_sizes_copy":
            blocks[-1].copy_of = tuple(blocks[:-1])
        elif blocks[0].kind == trace.GATHERED:
            _relabel(blocks, trace.GATHERED)


def _locals_of(values: Iterable[Any]) -> list[Tensor]:
    tensors = (each for each in values if isinstance(each, Tensor))
    with torch.no_grad():
        return [each.to_local() if isinstance(each, DTensor) else each for each in tensors]


def _relabel(blocks: list[Block], kind: str) -> None:
    """A gradient is known when it is sent, and so are those that it was copied or added from."""
    while blocks:
        block = blocks.pop()
        if kind == trace.GRADIENTS:
            blocks += block.copy_of
        block.kind, block.copy_of = kind, ()


def _allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=device)


class _Stream:
    def __init__(self, recorder: Recorder, priority: int = 0) -> None:
        self._recorder, self.number = recorder, next(recorder.numbers)

    def record_event(self) -> _Event:
        event = _Event(self._recorder)
        event.record(self)
        return event

    def wait_event(self, event: _Event) -> None:
        event.wait(self)

    def wait_stream(self, other: _Stream) -> None:
        other.record_event().wait(self)


class _Event:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.number = recorder, _NEVER_RECORDED

    def record(self, stream: _Stream | None = None) -> None:
        self.number = next(self._recorder.numbers)
        self._note(trace.Record, stream)

    def wait(self, stream: _Stream | None = None) -> None:
        self._note(trace.Wait, stream)

    def synchronize(self) -> None:
        self._recorder.entries.append(trace.Wait(trace.HOST, self.number))

    def _note(self, entry: type[trace.Record | trace.Wait], stream: _Stream | None) -> None:
        if self.number != _NEVER_RECORDED:
            recorder = self._recorder
            recorder.entries.append(entry((stream or recorder.stream).number, self.number))


class _Work:
    def __init__(self, done: _Event, held: Sequence[Any]) -> None:
        self._done, self._held = done, held

    def wait(self) -> None:
        self._done.wait()
        self._held = ()

    def synchronize(self) -> None:
        self._done.synchronize()


class _Bus(HostBus):
    """Records the copies of offloading, and the host's work on them."""

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        super().__init__(device)
        self._recorder, self._streams = recorder, (_Stream(recorder), _Stream(recorder))

    def upload(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Transfer]:
        self._recorder.label(rooms := list(map(torch.empty_like, tensors)), trace.GATHERED)
        return rooms, self._note(tensors, rooms, to_host=False)

    def download(self, rooms: Sequence[Tensor], tensors: Sequence[Tensor]) -> Transfer:
        self._recorder.label(tensors, trace.GRADIENTS)
        return self._note(tensors, [*tensors], to_host=True)

    def drain(self) -> None:
        self._recorder.stream.record_event().synchronize()

    def room_for(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._recorder.empty_like(tensor, trace.PINNED, dtype)

    def compute(
        self, operator: Callable[..., Any], targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> None:
        for target, source in zip(targets, sources, strict=True):
            operator(target, source)

    def _note(self, tensors: Sequence[Tensor], held: list[Tensor], *, to_host: bool) -> Transfer:
        (stream := self._streams[to_host]).wait_stream(self._recorder.stream)
        with self._recorder.on(stream):
            self._recorder.note_copies(tensors, to_host=to_host)
        return _Work(stream.record_event(), held)


class _Wire(Wire):
    """Records the direct transport's messages too, as one operation for each exchange."""

    def __init__(self, recorder: Recorder, *args: Any) -> None:
        super().__init__(*args)
        self._recorder = recorder

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        tensors = [[tensor for _, tensor in each] for each in (sends, receives)]
        in_place = not {*map(storage_key, tensors[0])}.isdisjoint(map(storage_key, tensors[1]))
        self._recorder.label(chain(*tensors), trace.GATHERED if in_place else trace.GRADIENTS)
        return [self._recorder.send_and_receive(self.group, *tensors)]
