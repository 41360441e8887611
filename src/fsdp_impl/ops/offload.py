"""Where offloaded shards lie, and their gradients' way to the host. See [Note: Offload]."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.optimizers import grad_of
from fsdp_impl.comm.bus import HostBus, Transfer
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.resting.tensor import Resting


def pin_shards(params: Iterable[Tensor]) -> None:
    """`to_empty`, a load or a cast gives a shard new memory, which is not pinned."""
    for local in _on_host(params):
        if not local.is_pinned():
            local.data = local.pin_memory()


def shows_writes(shard: Tensor) -> bool:
    """Not in memory that is pinned, or that `torch.load` made or NumPy saw, which cannot grow."""
    return shard.untyped_storage().resizable() and not shard.is_pinned()


def move_to_plain_memory(params: Iterable[Tensor]) -> None:
    """Give shards memory that `shows_writes`.

    Those with an alias stay, such as a state dict's or another process's, which must follow them.
    """
    for local in _on_host(params):
        if not (shows_writes(local) or local.is_shared() or internals.has_aliases(local, but=None)):
            local.data = local.clone()


def _on_host(params: Iterable[Tensor]) -> Iterator[Tensor]:
    shards = map(internals.local_or_plain, params)
    return (shard for shard in shards if type(shard) is Tensor and shard.is_cpu and shard.numel())


class DeviceGradient(Resting):
    """The reduced gradient of an offloaded parameter, which is still being added up on the device.

    What asks for the local tensor gets it on the host, and from then on this is a plain `Resting`.
    That takes no other rank, and changes no bit.
    """

    total: Tensor
    _bus: HostBus

    @classmethod
    def of(cls, param: ShardedParam, total: Tensor, bus: HostBus) -> Tensor:
        """It takes over `total`."""
        gradient = internals.wrap(total.new_empty(0, device="cpu"), param.grad_spec, Resting)
        vars(gradient).update(total=total, _bus=bus)
        gradient.__class__ = cls
        return gradient

    def land(self, local: Tensor | None = None) -> Tensor:
        """Become a gradient on the host, with the values of `local` if they are there already."""
        if local is None:
            with internals.bookkeeping():
                self._bus.drain()  # the caller may be on any stream
                local = self._bus.room_for(self.total)
                (transfer := self._bus.download([local], [self.total])).wait()
                transfer.synchronize()
        del self.total, self._bus
        self.__class__ = Resting  # type: ignore[assignment]
        internals.set_local(self, local)
        return local

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        self.land()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.land()
        return self.__reduce_ex__(protocol)

    _local_tensor = property(land, land)  # type: ignore[arg-type]


def grads_of(params: Iterable[ShardedParam]) -> list[Any]:
    """What is in their `.grad`."""
    with internals.without_subclass_functions():
        return list(map(grad_of, each.read(params, "dtensor")))


def on_device(params: Iterable[ShardedParam]) -> list[DeviceGradient]:
    """Those of their gradients that have not been sent to the host."""
    return [grad for grad in grads_of(params) if type(grad) is DeviceGradient]


class _Download(NamedTuple):
    bucket: Bucket
    transfer: Transfer
    copies: list[Tensor]
    then: Callable[[list[Tensor]], None]


class OffloadedGradients:
    """Those of one backward. The host takes each once it is `most_bytes` behind, so it adds up
    earlier gradients while the device computes later ones."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._nbytes = most_bytes, 0
        self._queue: deque[_Download] = deque()

    def send(
        self, bucket: Bucket, gradients: list[Tensor], then: Callable[[list[Tensor]], None]
    ) -> None:
        """Start `gradients` on their way, and call `then` with them on arrival, in order."""
        bus = cast(HostBus, bucket.bus)
        copies = list(map(bus.room_for, gradients))
        self._queue.append(_Download(bucket, bus.download(copies, gradients), copies, then))
        self._nbytes += sum(each.read(copies, "nbytes"))
        if len(self._queue) > 1:
            self._queue[-2].transfer.wait()  # which frees its memory on the device
        while self._nbytes > self._most_bytes and len(self._queue) > 2:
            self._hand_over()

    def add_on_device(
        self, bucket: Bucket, params: list[ShardedParam], shards: list[Tensor], *, stays: bool
    ) -> bool:
        """Add reduced `shards` to a sum that `stays` there, or that is there and now goes.

        False if the sum is on the host, where later terms must follow to keep their order.
        """
        classes = set(map(type, grads := grads_of(params)))
        is_sent = any(download.bucket is bucket for download in self._queue)
        if is_sent or not (classes == {DeviceGradient} or (stays and classes == {type(None)})):
            return False
        if grads[0] is None:
            for param, shard in zip(params, shards, strict=True):
                total = shard.to(param.grad_dtype)
                param.dtensor.grad = DeviceGradient.of(param, total, cast(HostBus, bucket.bus))
            return True
        internals.add_each(totals := each.read(grads, "total"), shards)
        if not stays:
            self.send(bucket, totals, lambda copies: each.call(_land, grads, copies))
        return True

    def hand_over_all(self) -> None:
        """Deliver all that is on its way."""
        while self._queue:
            self._hand_over()

    def abandon(self) -> None:
        """Deliver nothing more. Sums that were on the device stay there."""
        while self._queue:
            self._queue.pop().transfer.wait()

    def _hand_over(self) -> None:
        _, transfer, copies, then = self._queue.popleft()
        transfer.wait()
        transfer.synchronize()
        self._nbytes -= sum(each.read(copies, "nbytes"))
        then(copies)


def _land(gradient: Tensor, local: Tensor) -> None:
    if type(gradient) is DeviceGradient:  # or something has asked for it meanwhile
        gradient.land(local)
