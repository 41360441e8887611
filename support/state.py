"""A small model with every awkward kind of parameter, and ways to train and compare it."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint  # once here, rather than once in every rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from fsdp_impl import FSDPError, fully_shard
from support.engine import seeded


class Net(nn.Module):
    """`gate` has one row and `b` two, so most ranks own nothing of them."""

    def __init__(self, scalar=True, width=5):
        super().__init__()
        self.embed = nn.Embedding(7, width)
        self.a = nn.Linear(width, width)
        self.b = nn.Sequential(nn.Linear(width, 2), nn.Tanh(), nn.Linear(2, width))
        self.gate = nn.Linear(width, 1)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(1.5) if scalar else torch.tensor([1.5]))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, tokens, dropout=0.0):
        self.calls += 1
        x = nn.functional.dropout(self.a(self.embed(tokens)), dropout)
        x = self.frozen(self.b(x)) * self.gate(x).sigmoid()
        return self.head(x) * self.scale


def net(seed=0, **options):
    return seeded(lambda: Net(**options).double(), seed)


def mesh_of(*shape, names=("replicate", "shard")):
    device = torch.get_default_device().type
    return init_device_mesh(device, shape, mesh_dim_names=names[-len(shape) :])


def shard(model, mesh=None, engine=fully_shard, **options):
    mesh = mesh or mesh_of(dist.get_world_size())
    for unit in (model.a, model.b, model):
        engine(unit, mesh=mesh, **options)
    return model


def adamw(model):
    named = dict(model.named_parameters())
    biases = [p for name, p in named.items() if name.endswith("bias")]
    others = [p for name, p in named.items() if not name.endswith("bias")]
    groups = [{"params": others}, {"params": biases, "weight_decay": 0.0, "lr": 0.03}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def backward(model, step, dropout=0.0):
    """All ranks see one batch, so the mean of their gradients is one process's on any mesh."""
    tokens = (torch.arange(6) * (step + 2) + step) % 7
    loss = nn.functional.cross_entropy(model(tokens, dropout), tokens.roll(1))
    loss.backward()
    return loss.item()


def train(model, optim, steps, dropout=0.0):
    losses = []
    for step in steps:
        losses.append(backward(model, step, dropout))
        optim.step()
        optim.zero_grad()
    return losses


def by_name(model, optim):
    """An unsharded optimizer's state in the documented form, made with torch alone."""
    name = {parameter: name for name, parameter in model.named_parameters()}
    return {
        "state": {name[p]: state for p, state in optim.state.items() if state},
        "param_groups": [
            {**group, "params": [name[p] for p in group["params"]]} for group in optim.param_groups
        ],
    }


def shards(model, optim=None):
    """A copy of all that this rank holds, made with none of the code under test."""

    def local(tensor):
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()

    held = {name: local(tensor) for name, tensor in model.state_dict().items()}
    for index, state in optim.state_dict()["state"].items() if optim else ():
        held.update({f"{index}.{key}": local(tensor) for key, tensor in state.items()})
    return {**held, "lr": [group["lr"] for group in optim.param_groups] if optim else []}


def assert_same(actual, expected, tolerance=0.0):
    """Nested state is equal; `tolerance` allows for float64 sums in another order."""
    if isinstance(expected, dict):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs, tolerance)
    elif isinstance(expected, torch.Tensor):
        assert not isinstance(actual, DTensor)
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=0, abs=tolerance)
    else:
        assert actual == expected


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(first := [own])
        yield Path(first[0])
        dist.barrier()


def refusal(call, *args, **kwargs):
    with pytest.raises(FSDPError) as caught:
        call(*args, **kwargs)
    return str(caught.value)
