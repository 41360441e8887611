"""What a tensor at rest may ask of the model that it belongs to. `runtime/lending.py` answers."""

import weakref
from collections.abc import Iterable, KeysView
from typing import Protocol

from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import holder_of_values
from fsdp_impl.comm.channel import turns

Memory = tuple[int, int]  # where a shard begins: its storage, and its offset in that


class Forgettable(Protocol):
    """The record of a formula. See [Note: Formulas]."""

    def forget(self) -> None:
        """Let go of the weights."""


class LastForward(Protocol):
    """Stands for a model's last forward, for as long as its wholes have the shards' values."""

    records: weakref.WeakSet[Forgettable]  # to be forgotten with those wholes


class RunningParam(Protocol):
    """One parameter of a model that has run."""

    @property
    def parameter(self) -> Tensor:
        """The parameter itself, of which a tensor on its memory may be only an alias."""

    @property
    def model(self) -> "RunningModel":
        """The model."""

    @property
    def is_gathered(self) -> bool:
        """Whether it is the root's own, and every rank still has the last forward's whole of it."""

    @property
    def is_rounded(self) -> bool:
        """Whether a forward has it in another dtype than the stored one."""

    def reduction(self) -> tuple[tuple[int, ...], float]:
        """The mesh dimensions that gradients are summed over, and their divisor."""

    def whole(self) -> Tensor | None:
        """The whole as the last forward had it. Only the first call after that may communicate."""

    def note_write(self) -> None:
        """Its shard has changed, so the model's wholes are out of date."""

    def take(self, gradient: Tensor, *, lent: bool) -> bool:
        """Have this rank's whole gradient reduced with the model's own, if that can be done."""


class RunningModel(Protocol):
    """A root that has run."""

    serial: tuple[int, ...]  # the same on every rank
    last_forward: LastForward | None  # until a backward or a write makes it out of date
    awaits_backward: bool

    @property
    def at_rest(self) -> bool:
        """Whether no pass is running or opening."""

    def put_to_rest(self, modules: set[nn.Module]) -> bool:
        """Have those of `modules` that are its own hold their shards. False if a pass is open."""

    @property
    def memories(self) -> KeysView[Memory]:
        """Where its shards lie."""

    def find(self, memory: Memory) -> RunningParam | None:
        """Its parameter whose shard lies in `memory`."""

    def settle(self) -> None:
        """Bring to the shards what a loss has done to the weights."""

    def make_way(self) -> None:
        """Suspend its backward, if that is under way."""


models: weakref.WeakSet[RunningModel] = weakref.WeakSet()
# Those that have a `last_forward`, or have kept wholes after a backward.
with_wholes: weakref.WeakSet[RunningModel] = weakref.WeakSet()
unsettled: set[weakref.ref[RunningModel]] = set()  # a plain set, since every `.grad` looks at it
in_forward: set[weakref.ref[RunningModel]] = set()  # likewise, for every write
in_step: dict[object, list[Tensor]] = {}  # the parameters of each optimizer that is updating now
# Whether offloaded shards have been in a graph. Autograd would run their nodes on a thread beside
# the device's, and the collectives of the two would cross.
offloaded_in_graph = False


def memory_of(tensor: Tensor) -> Memory:
    if type(local := internals.local_of(tensor)) is not Tensor:
        local = holder_of_values(local)
    return internals.storage_key(local), int(local.storage_offset())


def param_in(memory: Memory) -> RunningParam | None:
    """Two models may share a parameter, and all ranks must choose the same."""
    ordered = sorted(models, key=lambda model: (model.last_forward is None, model.serial))
    return next(filter(None, (model.find(memory) for model in ordered)), None)


def settle() -> None:
    """Call it before shards or their gradients are looked at. It is for the thread that trains."""
    while unsettled and internals.graph_task() is None and not turns.may_meet_a_pass:
        if model := unsettled.pop()():
            model.settle()


@internals.outside_compiler
def make_way(*_: object) -> None:
    """Call it in a backward before a collective. Other ranks may wait for this one in a pass."""
    for model in sorted(models, key=lambda model: model.serial):
        model.make_way()


def note_writes(memories: set[Memory]) -> None:
    for model in {*with_wholes, *filter(None, (each() for each in in_forward))}:
        for param in filter(None, map(model.find, model.memories & memories)):
            param.note_write()


def any_has_a_whole(tensors: Iterable[Tensor]) -> bool:
    """Whether one of them is the shard of a model that has wholes, as a teacher has."""
    if not with_wholes:
        return False
    memories = set(map(memory_of, tensors))
    return any(not model.memories.isdisjoint(memories) for model in list(with_wholes))
