"""The collectives that DTensor makes for an operation at rest, which only some ranks may have run.

[Note: A collective that one rank makes alone]
`weight.std()` and `weight.full_tensor()` communicate, and `weight.sum()` does not. Only DTensor
knows which, and it says so when it redistributes an operand. The ranks of that collective then
meet on their channel first, where ranks that have begun a pass instead answer too, and all raise.

A collective among fewer ranks, such as one replica's under HSDP, has no channel. It may be meant
for just those, so it goes ahead, and the line is logged if it takes long. One for a loss cannot be,
since the replicas would drift apart, and there the whole mesh meets.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import all_gather_flat, ranks_along
from fsdp_impl._torch.engine import Spec
from fsdp_impl._torch.resting import PENDING, flatten_call, is_watched
from fsdp_impl.comm.channel import Channel, turns
from fsdp_impl.errors import users_line
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.long_waits import warning_of_a_long_wait
from fsdp_impl.protocol.meeting import compare
from fsdp_impl.protocol.schedule import ControlMessage
from fsdp_impl.resting import running
from fsdp_impl.resting.calls import is_distributed, is_tracked, tensors_in

_DOING = "exchange parts of a sharded tensor"
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


class _Operations(threading.local):
    """`with operation.on(operands)` marks one at rest. Other DTensors are left alone."""

    def __init__(self) -> None:
        self.running: list[Any] = []
        self.series: list[Any] | None = None  # the shapes of all that `gathering_all` will gather
        self.met: set[tuple[int, ...]] = set()  # the ranks that are known to gather the same

    def on(self, operands: Any) -> "_Operations":
        self.running.append(operands)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.running.pop()


operation = _Operations()
ALONE = object()  # in place of the operands of one that is only tried, and so may not communicate


@contextmanager
def gathering_all(state: Any) -> Iterator[None]:
    """Around the gathers of a state dict. If all ranks do so, they meet only for the first."""
    before, values = (operation.series, operation.met), flatten_call(state)[0]
    operation.series = [tuple(each.shape) for each in values if is_distributed(each)]
    operation.met = set()
    try:
        yield
    finally:
        operation.series, operation.met = before


def redistribute_shard(
    original: Callable[..., Tensor],
    local_tensor: Tensor,
    current_spec: Spec,
    target_spec: Spec,
    **options: Any,
) -> Tensor:
    """Stands in for DTensor's `original`, which libraries call with these names."""
    if operation.running and operation.running[-1] is ALONE:
        raise RuntimeError("It would communicate.")
    if local_tensor.is_cpu and _has_no_host_backend(current_spec.mesh):  # it is offloaded
        on_device = local_tensor.to(current_spec.mesh.device_type)
        return redistribute_shard(original, on_device, current_spec, target_spec, **options).cpu()
    if not operation.running:
        return original(local_tensor, current_spec, target_spec, **options)
    old, new = current_spec.placements, target_spec.placements
    wants_whole = not (cut_axes(new) or options.get("async_op"))
    if wants_whole and (whole := joined(local_tensor, current_spec)) is not None:
        return whole
    with _meeting(current_spec.mesh, [axis for axis in cut_axes(old) if old[axis] != new[axis]]):
        return original(local_tensor, current_spec, target_spec, **options)


def _has_no_host_backend(mesh: DeviceMesh) -> bool:
    return mesh.device_type != "cpu" and "cpu:" not in dist.get_backend_config(mesh.get_group(0))


def joined(local: Tensor, spec: Spec) -> Tensor | None:
    """The whole, if one collective on rows or on terms gives it. That takes half DTensor's time."""
    mesh, axes = spec.mesh, cut_axes(spec.placements)
    if len(axes) != 1 or type(local) is not Tensor or is_tracked(local) or is_watched():
        return None
    if local.device.type != mesh.device_type or len(ranks_along(mesh, axes)) < 2:
        return None
    place: Any = spec.placements[axes[0]]
    if type(place) is Shard and place.dim == 0 and spec.shape.numel():
        with _meeting(mesh, axes):
            return _all_gather(local, spec.shape, mesh.get_group(axes[0]))
    if type(place) in PENDING and place.reduce_op in _OPS and local.is_floating_point():
        with _meeting(mesh, axes):
            return _all_reduce(local, place, mesh.get_group(axes[0]))
    return None


def cut_axes(placements: Sequence[Placement]) -> list[int]:
    return [axis for axis, place in enumerate(placements) if not place.is_replicate()]


def _all_gather(local: Tensor, shape: torch.Size, group: dist.ProcessGroup) -> Tensor:
    rows, rest = -(-shape[0] // group.size()), shape[1:]
    if len(local) < rows:
        local = torch.cat([local, local.new_zeros(rows - len(local), *rest)])
    whole = local.new_empty(rows * group.size(), *rest)
    piece = local.resolve_conj().resolve_neg().contiguous()
    all_gather_flat(internals.as_bytes(whole), internals.as_bytes(piece), group)
    return whole.resize_(shape)  # shrinking drops the padding, and moves nothing


def _all_reduce(local: Tensor, place: Any, group: dist.ProcessGroup) -> Tensor:
    order = getattr(place, "norm_type", 1)
    total = (local.clone() if order == 1 else local**order).contiguous()
    dist.all_reduce(total, _OPS[place.reduce_op], group)
    return total if order == 1 else total.pow_(1.0 / order)


def _meeting(mesh: DeviceMesh, axes: list[int]) -> AbstractContextManager[None]:
    """Meet the ranks of a collective along `axes`. Returns the context to make it in."""
    ranks = ranks_along(mesh, axes) if operation.running else ()
    if len(ranks) < 2 or ranks in operation.met or not _is_between_passes():
        return nullcontext()
    line, channel = users_line(), Channel.of_ranks(ranks)
    if channel is None and _is_for_a_loss():
        channel = Channel.of_ranks(ranks_along(mesh, range(mesh.ndim)))
    waiting = warning_of_a_long_wait(dist.get_rank(), f"{_DOING}, at {line}")
    if not (channel and channel.is_connected):
        return waiting
    with waiting:
        differing = compare(channel, ControlMessage((), _DOING, operation.series, line))
    if operation.series and not differing:
        operation.met.add(ranks)
    return nullcontext()


def _is_for_a_loss() -> bool:
    with internals.without_subclass_functions():
        is_in_graph = any(map(is_tracked, tensors_in(operation.running)))
    return is_in_graph and any(model.awaits_backward for model in running.with_wholes)


def _is_between_passes() -> bool:
    """On the thread that trains. In a pass, a step or a save, the ranks have met already."""
    if internals.graph_task() is not None or running.in_step:
        return False
    if turns.may_meet_a_pass or turns.caller is threading.current_thread():
        return False
    recovery.wait_until_wound_down()
    return all(model.at_rest for model in running.models)
