"""Small models, and the one-process reference that the engine's own tests compare with."""

import copy
import math
import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from fsdp_impl import fully_shard
from support import wires

try:
    from expecttest import assert_expected_inline
except ImportError:  # it is needed only to rewrite the snapshots

    def assert_expected_inline(actual, expected):
        assert actual == expected, f"expected:\n{expected}\n\ngot:\n{actual}"


WIDTH = 7  # no mesh in the tests divides it
LIKE_A_LARGE_MODEL = (128, 0, 0)  # matrices travel alone, and nothing is merged or kept
TRANSPORTS = ("direct", "collective")

meshes = pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["fsdp3", "hsdp2x2"])


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=10):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def branch(self, x):
        return self.down(torch.tanh(self.up(self.norm(x))))

    def forward(self, x):
        return x + self.branch(x)


class Stack(nn.Module):
    def __init__(self, depth=3, block=Block):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 1)  # some ranks own none of it

    def forward(self, x, route=None):
        x = self.first(x)
        for index in range(len(self.blocks)) if route is None else route:
            x = self.blocks[index](x)
        return self.head(x)


def on_mesh(ranks, shape, body, *args, **kwargs):
    """Run `body(mesh, *args)` on each rank."""
    return ranks(math.prod(shape), lambda: body(make_mesh(shape), *args), **kwargs)


def make_mesh(shape, names=("replicate", "shard")):
    device = torch.get_default_device().type
    return init_device_mesh(device, tuple(shape), mesh_dim_names=names[-len(shape) :])


def each_path():
    """Loop over both transports, at the default sizes and at a large model's, on a hostile wire."""
    wires.use(wire=wires.HostileWire)
    for transport in TRANSPORTS:
        for sizes in (None, LIKE_A_LARGE_MODEL):
            os.environ["FSDP_IMPL_TRANSPORT"] = transport
            wires.use_sizes(sizes)
            yield sizes
            assert wires.outstanding() == 0


def each_size():
    for sizes in None, LIKE_A_LARGE_MODEL:
        wires.use_sizes(sizes)
        yield sizes


def seeded(make, seed=0):
    """`make()` with the same weights on every device, whose own generators would differ."""
    torch.manual_seed(seed)
    if (device := torch.get_default_device()).type in ("cpu", "meta"):
        return make()
    with torch.device("cpu"):
        model = make()
    return model.to(device)


def twins(make=Stack, dtype=torch.float64):
    torch.manual_seed(0)
    model = make().to(dtype)
    return model, copy.deepcopy(model)


def shard_blocks(model, mesh=None, **options):
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def sharded_twins(mesh=None, make=Stack, dtype=torch.float64, **options):
    model, plain = twins(make, dtype)
    return shard_blocks(model, mesh, **options), plain


def batch(index, dtype=torch.float64, shape=(4, WIDTH)):
    generator = torch.Generator().manual_seed(index)
    values = torch.randn(shape, generator=generator, device="cpu")
    return values.to(torch.get_default_device(), dtype)


def squared(model, index):
    return model(batch(index)).square().mean()


def backward_both(model, plain, step=0, loss=squared, mesh=None):
    """Each rank takes its microbatch; the plain model takes the mean over all of them."""
    world, rank = (
        (mesh.size(), _place_in(mesh)) if mesh else (dist.get_world_size(), dist.get_rank())
    )
    loss(model, step * world + rank).backward()
    (sum(loss(plain, step * world + each) for each in range(world)) / world).backward()


def sgd(params):
    return torch.optim.SGD(params, lr=0.05)


class ShardwiseSGD(torch.optim.Optimizer):
    """A user's own optimizer, which writes to the shards behind DTensor's back."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                values, grad = (getattr(t, "_local_tensor", t) for t in (param, param.grad))
                values.sub_(grad, alpha=0.05)


def accumulate_both(model, plain, mesh=None, steps=2, microbatches=3, loss=squared, between=None):
    optimizers = [sgd(each.parameters()) for each in (model, plain)]
    for index in range(steps * microbatches):
        is_last = (index + 1) % microbatches == 0
        with nullcontext() if is_last else model.no_sync():
            backward_both(model, plain, index, loss, mesh)
        if is_last:
            assert_same_gradients(model, plain)
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
        elif between:
            between(index)
    assert_same_weights(model, plain)


def train_both(model, plain, steps=3, loss=squared, mesh=None, optimizer=sgd):
    """Checks the gradients of every step, and the weights after the last."""
    optimizers = [optimizer(each.parameters()) for each in (model, plain)]
    for step in range(steps):
        backward_both(model, plain, step, loss, mesh)
        assert_same_gradients(model, plain)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, plain)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def assert_same_gradients(model, plain):
    expected = {name: param.grad for name, param in plain.named_parameters()}
    assert any(grad is not None for grad in expected.values())
    _assert_same({name: param.grad for name, param in model.named_parameters()}, expected, 1e-9)


def assert_same_weights(model, plain):
    _assert_same(model.state_dict(), plain.state_dict(), 1e-8)


def _assert_same(actual, expected, rtol):
    """Each rank checks its own shards, which also shows that replicas are equal."""
    assert list(actual) == list(expected)
    for name, ours in actual.items():
        theirs = expected[name]
        assert (ours is None) == (theirs is None), name
        if isinstance(ours, DTensor) and any(p.is_partial() for p in ours.placements):
            ours = whole(ours)
        elif isinstance(ours, DTensor):
            ours, theirs = ours._local_tensor.to(theirs.device), _own_part(theirs, ours)
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
            assert torch.allclose(ours, theirs, rtol, rtol / 1000), f"{name}: {ours} != {theirs}"


def _own_part(tensor, like):
    mesh = like.device_mesh
    for axis in reversed(range(mesh.ndim)):  # tensor parallelism cuts first
        if (dim := getattr(like.placements[axis], "dim", None)) is not None:
            chunks = tensor.chunk(mesh.size(axis), dim)
            rank = mesh.get_local_rank(axis)
            tensor = chunks[rank] if rank < len(chunks) else tensor.narrow(dim, 0, 0)
    return tensor


def _place_in(mesh):
    return mesh.mesh.flatten().tolist().index(dist.get_rank())
