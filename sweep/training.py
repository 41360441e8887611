"""The same short training, on this rank of a sharded model and in one plain process."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl.nested import replace_tensors

STEPS = 2  # the second follows the plan that the first made, on weights that have changed
RATE = 0.01


class Seen(NamedTuple):
    """A copy of a tensor, or of this rank's shard of one that is cut along `dim`."""

    values: Tensor
    shape: tuple[int, ...]
    dim: int | None

    @classmethod
    @torch.no_grad()
    def of(cls, tensor):
        if not isinstance(tensor, DTensor):
            return cls(tensor.to_dense().clone(), tuple(tensor.shape), None)
        dim = getattr(tensor.placements[0], "dim", None)
        return cls(tensor.to_local().clone(), tuple(tensor.shape), dim)


def fresh(case, dtype):
    """No weight starts at zero, which would hide the gradients of those before it."""
    torch.manual_seed(0)
    model = case.build().to(dtype).train()
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.add_(torch.randn_like(param), alpha=0.02)
    return model


def train_sharded(case, model, dtype):
    """This rank's outputs, gradients, weights and buffers, by name."""
    optim, rank, seen = _optimizer(model), dist.get_rank(), {}
    for step in range(STEPS):
        optim.zero_grad()
        seen |= _microbatch(case, model, dtype, step, rank)
        seen |= _gradients(model, step)
        _update(case, model, optim, step)
    return seen | _evaluated(case, model, dtype, rank)


def train_plain(case, replicas, dtype):
    """What `train_sharded` should give, with whole tensors, and without a word to another rank.

    A router's loss and BatchNorm's statistics are no means over samples, and a forward may keep
    state. So each rank's microbatch has a replica of its own, and their gradients are averaged.
    """
    optims, ours, seen = list(map(_optimizer, replicas)), dist.get_rank(), {}
    hooks = {param: _take_hooks(param) for replica in replicas for param in replica.parameters()}
    for step in range(STEPS):
        for rank, replica in enumerate(replicas):
            replica.zero_grad()
            outputs = _microbatch(case, replica, dtype, step, rank)
            seen |= outputs if rank == ours else {}
        for copies in zip(*(replica.parameters() for replica in replicas), strict=True):
            if gradients := [param.grad for param in copies if param.grad is not None]:
                for param in copies:
                    param.grad = sum(gradients[1:], gradients[0]) / len(replicas)
                    for hook in hooks[param]:
                        param.grad = hook(param.grad)
        seen |= _gradients(replicas[ours], step)
        for replica, optim in zip(replicas, optims, strict=True):
            _update(case, replica, optim, step)
    return seen | _evaluated(case, replicas[ours], dtype, ours)


def _take_hooks(param):
    """In one process, a parameter's hooks see the gradient of the global batch."""
    registered = param._backward_hooks or {}
    return [registered.pop(key) for key in list(registered)]


def _optimizer(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)


def _update(case, model, optim, step):
    optim.step()
    if getattr(case, "allocates", False):
        model.update_and_allocate(step + 1)


def _forward(case, model, dtype, step, rank):
    torch.manual_seed(1 + step * dist.get_world_size() + rank)
    tensors = []
    replace_tensors(output := model(**case.batch(model, dtype)), tensors.append, Tensor.clone)
    return output, tensors


def _microbatch(case, model, dtype, step, rank):
    """Every output joins the loss, so that a gradient comes back through each hidden state."""
    _, tensors = _forward(case, model, dtype, step, rank)
    loss = sum(_mixed(tensor) for tensor in tensors if tensor.requires_grad)
    loss.backward()
    return _named(f"step {step + 1}", {"loss": loss, **_outputs(tensors)})


def _mixed(tensor):
    """A plain mean would give a normalised tensor no gradient. A scalar, as a loss, is kept."""
    factors = torch.arange(tensor.numel()).cos().view(tensor.shape)
    return (tensor.nan_to_num(0, 0, 0) * factors).mean()


def _outputs(tensors):
    return {f"output {number}": tensor for number, tensor in enumerate(tensors)}


def _gradients(model, step):
    found = {f"gradient {n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return _named(f"step {step + 1}", found)


def _evaluated(case, model, dtype, rank):
    with torch.no_grad():
        _, tensors = _forward(case, model.eval(), dtype, STEPS, rank)
    weights = {f"weight {name}": param for name, param in model.named_parameters()}
    buffers = {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return _named("at the end", _outputs(tensors) | weights | buffers)


def _named(when, tensors):
    return {f"{when}: {name}": Seen.of(tensor) for name, tensor in tensors.items()}
