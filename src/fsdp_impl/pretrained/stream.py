"""`stream_weights`: whole weights for an inference engine, a batch at a time."""

from __future__ import annotations

import functools
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.channel import Channel, turns
from fsdp_impl.comm.line import Line
from fsdp_impl.comm.team import Team
from fsdp_impl.comm.wire import Stages, Work
from fsdp_impl.errors import FSDPError
from fsdp_impl.pretrained import casting, merging
from fsdp_impl.pretrained.merging import Derivation
from fsdp_impl.state import adapters, huggingface
from fsdp_impl.state.entry import Changes, assemble, state_call
from fsdp_impl.state.gather import GatherInput, finish, gather_all, gather_input_of, join
from fsdp_impl.state.huggingface import CONFIG, Conversion
from fsdp_impl.state.model import agreed_state, is_weight, unwrap
from fsdp_impl.state.shards import plain_copy


@state_call
def stream_weights(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_bytes: int = 1 << 30,
    merge_adapters: bool = False,
) -> Generator[tuple[str, Tensor], None, None]:
    """Yield `(name, whole tensor)` on the model's device, named as in Hugging Face's files.

    Every rank calls this, and gets copies of the same tensors. The next batch is gathered while
    this one is used. A rank may leave the loop early: it then serves those that go on. Another
    thread may read the result while forwards and backwards run, but not beyond the next step.

    Args:
        dtype: What floating-point tensors are cast to.
        max_bytes: The memory for this batch and the next. A larger tensor comes by itself.
        merge_adapters: Add peft's active adapters to the weights that are yielded. Otherwise they
            come last, named as in peft's files.
    """
    team = assemble(model, task := "stream the weights")
    state = agreed_state(team, task, model, filled=True)
    with team.together(task):
        casting.check_dtype(dtype)
        if type(max_bytes) is not int or max_bytes <= 0:
            raise FSDPError(f"max_bytes must be a positive whole number, not {max_bytes!r}")
        state = {name: value for name, value in state.items() if is_weight(name, value)}
        with internals.without_subclass_functions():  # only metadata is read
            contents = _StreamContents(unwrap(model), state, dtype, merge_adapters)
            batches = contents.batches(max_bytes // 2)
    arguments = [f"dtype={dtype}", f"max_bytes={max_bytes}", f"merge_adapters={merge_adapters}"]
    team.insist_alike(task, "their arguments", [*arguments, f"{len(batches)} batches"])
    stream: Any = _stream(_Gathers(team, batches, Changes(model)), contents, max_bytes)
    next(stream)  # from now on, closing it serves the other ranks
    return stream


@dataclass
class _GatherBatch:
    """What is gathered at once, and what can be yielded then."""

    inputs: dict[str, GatherInput | Tensor] = field(default_factory=dict)
    steps: list[tuple[list[Derivation], Conversion]] = field(default_factory=list)
    room: int = 0


class _StreamContents:
    """Derivations make the plain model's tensors from live ones, and conversions the files'."""

    def __init__(
        self, model: nn.Module, state: Mapping[str, Any], dtype: torch.dtype | None, merge: bool
    ) -> None:
        derivations, added = merging.derivations(model, state, merge=merge)
        self._state, body = state, adapters.body(model)
        self._derivation_of = {
            name: derivation for derivation in derivations for name in derivation.outputs
        }
        self._conversions = list(self._to_files(body))
        for name, key in added.items():
            self._derivation_of[name] = Derivation([key], {name: key})
            self._conversions.append(Conversion(name, [(name, None)]))
        like = {
            name: state[derivation.outputs[name]]
            for name, derivation in self._derivation_of.items()
        }
        stored = {n: quantised.unpacked_dtype(t) for n, t in like.items()}
        self._dtypes = casting.dtypes_for(stored, dtype, body)
        self._made: dict[str, Tensor] = {}

    def _to_files(self, body: nn.Module) -> Sequence[Conversion]:
        """A tied weight comes once, unless an adapter or the config has it otherwise."""
        live = {
            name: id(derivation if derivation.make else self._state[derivation.inputs[0]])
            for name, derivation in self._derivation_of.items()
        }
        if huggingface.is_model(body):
            ties = huggingface.tie_sources(body)
            names = tuple(n for n in live if n not in ties or live.get(ties[n]) != live[n])
            return _conversions(huggingface.config_files(body)[CONFIG], names)
        first = {each: name for name, each in reversed(live.items())}
        names = tuple(n for n in live if self._derivation_of[n].make or first[live[n]] == n)
        return [Conversion(name, [(name, None)]) for name in names]

    def batches(self, limit: int) -> list[_GatherBatch]:
        """Each takes no more than `limit` bytes, or has one step."""
        batches, seen = [_GatherBatch()], set()
        for conversion in self._conversions:
            needed = dict.fromkeys(self._derivation_of[name] for name in conversion.order)
            derivations = [derivation for derivation in needed if derivation not in seen]
            seen.update(derivations)
            inputs = {key: self._input(key, each) for each in derivations for key in each.inputs}
            room = sum(t.room if isinstance(t, GatherInput) else t.nbytes for t in inputs.values())
            if batches[-1].steps and batches[-1].room + room > limit:
                batches.append(_GatherBatch())
            batches[-1].inputs.update(inputs)
            batches[-1].steps.append((derivations, conversion))
            batches[-1].room += room
        return batches

    def _input(self, key: str, derivation: Derivation) -> GatherInput | Tensor:
        """It is cast before it travels, unless something is computed from it first."""
        tensor = self._state[key]
        dtype = tensor.dtype if derivation.make else self._dtypes[next(iter(derivation.outputs))]
        return gather_input_of(tensor, dtype) if isinstance(tensor, DTensor) else tensor

    def run(self, batch: _GatherBatch, wholes: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tensors of a batch, each of which is let go once it has been yielded."""
        for derivations, conversion in batch.steps:
            for derivation in derivations:
                given = {key: wholes.pop(key) for key in derivation.inputs}
                renamed = {name: given[key] for name, key in derivation.outputs.items()}
                self._made.update(derivation.make(given) if derivation.make else renamed)
            given = renamed = {}
            ready = conversion.run(lambda name: self._made.pop(name).to(self._dtypes[name]))
            for name in list(ready):
                yield name, ready.pop(name).contiguous()


@functools.lru_cache(maxsize=4)
def _conversions(config: str, names: tuple[str, ...]) -> Sequence[Conversion]:
    """Working them out can take longer than the gathers, and a job streams after every step."""
    if (fresh := huggingface.build_on_meta(config)) is None:
        return [Conversion(name, [(name, None)]) for name in names]
    return huggingface.conversions_to_disk(fresh, names)


@dataclass
class _LaunchedBatch:
    """A batch that has been launched."""

    batch: _GatherBatch
    line: Line | None  # if it travels on one
    stages: Stages[dict[str, Tensor]]
    works: Sequence[Work]

    @functools.cached_property
    def wholes(self) -> dict[str, Tensor]:
        """Wait for it."""
        return finish(self.stages, self.works)


class _Gathers:
    """This rank's way through the batches. All ranks launch one if any of them wants it.

    It travels on a `Line` if any rank's stream is read by a guest; see [Note: Threads].
    """

    def __init__(self, team: Team, batches: list[_GatherBatch], changes: Changes) -> None:
        self._team, self._changes, self._todo = team, changes, deque(batches)
        self._flight: _LaunchedBatch | None = None
        self._reader: threading.Thread | None = None  # the last thread that asked for a batch
        self._reading, self._left = threading.RLock(), False
        self._line: Line | FSDPError | None = None
        if not team.is_alone:
            try:
                self._line = Line(team.in_background())
            except FSDPError as error:  # the ranks cannot connect over gloo
                self._line = error
            if channel := Channel.of_ranks(team.ranks):
                channel.streams[id(self)] = self

    def next_batch(self, max_bytes: int) -> tuple[_GatherBatch, dict[str, Tensor]] | None:
        """A batch and its wholes. The one after it is launched, if there is room for both."""
        with self._reading:
            self._reader = threading.current_thread()
            if self._left:
                raise FSDPError(
                    "This rank went on without finishing the stream of weights, so the other ranks "
                    "have finished it alone. Call stream_weights again."
                )
            if not (self._todo or self._flight):
                return None
            if self._is_over():
                raise _Changed()
            if self._flight is None:
                self._launch(wanted=True)
            flight = self._land()
            if self._todo and flight.batch.room + self._todo[0].room <= max_bytes:
                self._launch(wanted=True)
            return flight.batch, flight.wholes

    def make_way(self) -> None:
        """Before a pass or another call. If any rank is still reading, this one leaves."""
        if self._reader is not threading.current_thread() or turns.is_guest:
            return
        with self._reading:
            if self._todo and not self._is_over() and not (self._flight and self._flight.line):
                if self._flight:
                    _ = self._flight.wholes  # the others may need all its stages first
                self._launch(wanted=False, pausing=True)
                if self._left:
                    self.close()

    def close(self) -> None:
        """Serve the other ranks, for as long as any wants more."""
        if sys.is_finalizing() or not dist.is_initialized():
            return
        with self._reading, suppress(_Changed):
            if self._is_over():  # so nobody is waiting, and this may be any moment
                for work in self._flight.works if self._flight else ():
                    work.wait()
                return
            while self._flight or self._todo:
                if self._flight:
                    self._land()
                else:
                    self._launch(wanted=False)

    def _is_over(self) -> bool:
        """Whether the trainer has gone on to change the weights. Guests ask each other instead."""
        return not (turns.is_guest and isinstance(self._line, Line)) and self._changes.found()

    def _launch(self, *, wanted: bool, pausing: bool = False) -> None:
        """Agree on the next batch. If every rank is `pausing`, nothing happens."""
        todo, self._todo = self._todo, deque()  # after a failure, nothing more is sent
        with nullcontext() if turns.is_guest else turns.lock:
            if turns.is_guest and isinstance(self._line, FSDPError):
                raise self._line
            peers = self._line if isinstance(self._line, Line) else self._team
            launches, goes_on, guests = peers.largest(wanted, not pausing, turns.is_guest)
            if goes_on:
                self._flight, self._left = None, self._left or pausing
            if launches:
                line = self._line if guests and isinstance(self._line, Line) else None
                stages = self._gather((batch := todo.popleft()).inputs, line)
                with internals.bookkeeping():
                    self._flight = _LaunchedBatch(batch, line, stages, next(stages))
            if launches or not goes_on:
                self._todo = todo

    def _land(self) -> _LaunchedBatch:
        """Wait for the batch that was launched."""
        assert self._flight is not None
        flight, todo, self._flight, self._todo = self._flight, self._todo, None, deque()
        _ = flight.wholes
        # Beside the trainer, a step may come at any moment and on some ranks first.
        if flight.line and flight.line.largest(self._changes.found())[0]:
            raise _Changed()
        self._todo = todo
        return flight

    def _gather(
        self, inputs: dict[str, GatherInput | Tensor], line: Line | None
    ) -> Stages[dict[str, Tensor]]:
        sharded = {key: each for key, each in inputs.items() if isinstance(each, GatherInput)}
        plain = {key: plain_copy(t, t.device) for key, t in inputs.items() if isinstance(t, Tensor)}
        for key, tensor in plain.items():  # all get the first rank's
            if line is None:
                plain[key] = self._team.broadcast_tensor(tensor).to(tensor.device)
            else:
                yield from line.broadcast(tensor)
        pieces = yield from gather_all(list(sharded.values()), line)
        wholes = [join(c, p, p.device) for c, p in zip(sharded.values(), pieces, strict=True)]
        del pieces
        yield ()
        return plain | dict(zip(sharded, wholes, strict=True))


class _Changed(FSDPError):
    def __init__(self, *_: Any) -> None:
        super().__init__(
            "The weights were changed while they were being streamed, so the rest would not fit "
            "those that came before. Finish the stream before the next step."
        )


def _stream(gathers: _Gathers, contents: _StreamContents, max_bytes: int) -> Iterator[Any]:
    try:
        yield None
        while landed := gathers.next_batch(max_bytes):
            yield from contents.run(*landed)
    finally:
        gathers.close()
