"""Running a sequence, in one process or on a rank."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from property_tests.sequences import operations


class Model(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))
        self.bias = nn.Parameter(torch.randn(shape[0]))

    def forward(self, rank):
        return (self.weight * (rank + 1)).sin().sum() + (self.bias + rank).cos().sum()

    def tensors(self):
        return [self.bias.grad, self.bias, self.weight.grad, self.weight]


@dataclass
class Value:
    """A tensor, and a plain twin that tells which operations are valid and what they share."""

    tensor: Tensor
    twin: Tensor
    gathered: bool = False  # It may be a copy of rows, which says so if it is read when stale.
    stale: bool = False

    def shares_memory(self, other):
        return self.twin.untyped_storage() is other.untyped_storage()


def play(sequence, run):
    model = Model(sequence.shape)
    twin = copy.deepcopy(model)
    (sum(map(twin, range(run.world))) / run.world).backward()
    run.shard(model, shard_placement_fn=lambda p: Shard(min(sequence.shard_dim, p.ndim - 1)))
    with nullcontext() if sequence.synced or run.mesh is None else model.no_sync():
        run.loss(model).backward()
    values = [Value(*pair) for pair in zip(model.tensors(), twin.tensors(), strict=True)]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "These rows|This number")
        for number, step in enumerate(sequence.steps):
            _take(step, values, run, f"step {number}, {step.operation}")
        for number, value in enumerate(values):
            if not value.stale:
                _record(run, f"tensor {number} at the end", value.tensor)
    run.loss(model).backward()
    run.record_gradients(model, "after another backward")
    run.record_weights(model)


def _take(step, values, run, name):
    operation, writes = operations.ALL[step.operation], step.operation in operations.WRITES
    fresh = [value for value in values if not value.stale]
    x, y = (fresh[-1 - index % len(fresh)] for index in (step.x, step.y))
    if writes and step.n % 2 and step.operation in ("fill_", "mul_", "uniform_", "copy_ plain"):
        x = values[-1 - step.x % len(values)]  # a write reaches the shards even from stale rows
    if writes and y.shares_memory(x.twin):  # torch does not say what overlapping writes do
        y = Value(y.tensor.clone(), y.twin.clone())
    try:
        torch.manual_seed(step.n)
        twin = operation(x.twin, y.twin, step.n)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return
    torch.manual_seed(step.n)
    result = operation(x.tensor, y.tensor, step.n)
    if writes:
        for value in values:
            if value.gathered and value.shares_memory(x.twin):
                value.stale = value is not x
        _record(run, name, x.tensor)
    elif isinstance(twin, Tensor):
        _record(run, name, result)
        if twin.numel() and step.operation not in operations.NORMS:
            gathered = x.shares_memory(twin) and (x.gathered or step.operation in operations.VIEWS)
            values.append(Value(result, twin, gathered))
    else:
        run.record(name, result)


def _record(run, name, tensor):
    """The judge takes only finite values, so NaN and the infinities are recorded apart."""
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    run.record(name, whole.nan_to_num(0.0, 0.0, 0.0))
    kinds = torch.stack([whole.isnan(), whole.isposinf(), whole.isneginf()])
    run.record(f"where {name} is NaN, inf and -inf", kinds.double())
