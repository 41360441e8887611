"""Programs that need a weight to be a real leaf, whose memory is freed whoever holds it."""

import copy
import itertools
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import Function
from torch.nn import functional as F

from fsdp_impl import fully_shard, unsharded
from support import wires
from support.checks import Checks
from support.engine import (
    LIKE_A_LARGE_MODEL,
    WIDTH,
    Block,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    each_size,
    shard_blocks,
    sharded_twins,
    squared,
    whole,
)

check = Checks()


def require_right(mesh, make, loss=squared, **options):
    """The plain model has a backward for each rank's batch, with a `.grad` of its own each time."""
    for _ in each_size():
        model, plain = sharded_twins(mesh, make, **options)
        for step in range(2):
            loss(model, step * mesh.size() + dist.get_rank()).backward()
            terms = []
            for rank in range(mesh.size()):
                loss(plain, step * mesh.size() + rank).backward()
                terms.append([param.grad for param in plain.parameters()])
                plain.zero_grad()
            for param, *own in zip(plain.parameters(), *terms, strict=True):
                param.grad = None if own[0] is None else sum(own) / len(own)
            assert_same_gradients(model, plain)
            for each in model, plain:
                torch.optim.SGD(each.parameters(), lr=0.1).step()
                each.zero_grad()


def of(block):
    return partial(Stack, 3, block)


class InTiles(Function):
    """Runs a backward of its own for each row. `around` says what it does with the gradients."""

    @staticmethod
    def forward(ctx, function, around, x, params):
        ctx.function, ctx.around, ctx.params = function, around, params
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        rows = [row.detach().requires_grad_() for row in x.split(1)]
        for row, slope, _ in zip(
            rows, gradient.split(1), ctx.around(ctx.params, rows), strict=True
        ):
            with torch.enable_grad():
                ctx.function(row).backward(slope)
        return None, None, torch.cat([row.grad for row in rows]), None


def left_to_autograd(params, rows):
    yield from rows


def added_up_by_hooks(params, rows):
    totals = {param: torch.zeros_like(param) for param in params}

    def hook(param, is_last, gradient):
        totals[param] += gradient
        if is_last:
            param.grad = None
            return totals[param]

    for row in rows:
        handles = [p.register_hook(partial(hook, p, row is rows[-1])) for p in params]
        yield
        for handle in handles:
            handle.remove()


class Tiled(Block):
    around = staticmethod(left_to_autograd)

    def forward(self, x):
        params = [*self.up.parameters(), *self.down.parameters()]
        mlp = lambda h: self.down(self.up(h).tanh())  # noqa: E731
        return x + InTiles.apply(mlp, self.around, self.norm(x), params)


class TiledWithHooks(Tiled):
    around = staticmethod(added_up_by_hooks)


class OnlyTiled(TiledWithHooks):
    def __init__(self):
        super().__init__()
        self.norm = nn.Identity()


@check
def a_backward_for_each_tile(mesh):
    for block in Tiled, TiledWithHooks, OnlyTiled:
        require_right(mesh, of(block))


@check
def tiles_are_reduced_once_and_before_the_backward_ends(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL, split=1 << 20)
    counts = []
    for block in Block, Tiled, OnlyTiled:
        model, _ = sharded_twins(mesh, of(block), reshard_after_forward=False)
        squared(model, 0).backward()
        model.zero_grad()
        last = model.blocks[-1].up.weight
        loss, reduced = squared(model, 0), []
        with wires.recording() as log:
            loss.backward()
        hook = model.first.register_forward_hook(
            lambda _, __, out: out.register_hook(lambda _: reduced.append(last.grad)) and None  # noqa: B023
        )
        model.zero_grad()
        squared(model, 0).backward()
        hook.remove()
        assert mesh.ndim == 2 or reduced[0] is not None
        counts.append(len(log))
    assert counts == counts[:1] * 3


@check
def tiles_whose_layers_are_units(mesh):
    def make():
        return Stack(2, TiledWithHooks)

    for _ in each_size():
        torch.manual_seed(0)
        plain = make().double()
        model = copy.deepcopy(plain)
        for block in model.blocks:
            for unit in block.up, block.down, block:
                fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        fully_shard(model, mesh=mesh)
        for each in model, plain:
            squared(each, 0).backward()
        assert_same_gradients(model, plain)


@check
def an_evaluation_that_runs_a_backward_after_a_step(mesh):
    class WithAFusedLoss(Stack):
        def forward(self, x):
            h = self.blocks[0](self.first(x)).detach()
            with torch.enable_grad():
                (loss := self.head(h).square().sum()).backward()
            return loss.detach()

    for _ in each_size():
        losses = []
        for each in sharded_twins(mesh, partial(WithAFusedLoss, 1)):
            each(batch(0))
            torch.optim.SGD(each.parameters(), lr=0.1).step()
            with torch.no_grad():
                losses.append(each(batch(1)))
        torch.testing.assert_close(*losses)


class OnCtx(Function):
    """Hands the weight to C++, as an extension does, which knows no `__torch_function__`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunction():
            return gradient @ ctx.weight, gradient.T @ ctx.x


class KeepsItOnCtx(Block):
    def branch(self, x):
        return self.down(OnCtx.apply(self.norm(x), self.up.weight).tanh())


class CachesIt(Block):
    cached = None

    def branch(self, x):
        self.cached = self.cached or [self.up.weight]
        return self.down(F.linear(self.norm(x), self.cached[0]).tanh())


@check
def a_weight_that_is_held_is_freed_all_the_same(mesh):
    for block in KeepsItOnCtx, CachesIt:
        require_right(mesh, of(block), reshard_after_forward=True)
        model, _ = sharded_twins(mesh, of(block), reshard_after_forward=True)
        storages = []

        def note(module, _):
            storages.append(weakref.ref(module.up.weight.untyped_storage()))  # noqa: B023

        for each in model.blocks:
            each.register_forward_pre_hook(note)
        for _ in range(2):
            loss = squared(model, 0)
            assert not any(storage() for storage in storages)
            loss.backward()
            assert not any(storage() for storage in storages)


@check
def a_held_weight_is_gathered_though_its_units_output_is_written_to(mesh):
    class ReturnsAView(KeepsItOnCtx):
        def forward(self, x):
            return super().forward(x).view(x.shape)

    class WritesToIt(Stack):
        def forward(self, x):
            return self.head(self.blocks[0](self.first(x)).mul_(2))

    require_right(mesh, partial(WritesToIt, 1, ReturnsAView), reshard_after_forward=True)


@check
def a_freed_weight_is_gathered_for_a_read_or_raises(mesh):
    model, plain = sharded_twins(mesh, of(CachesIt), reshard_after_forward=True)
    backward_both(model, plain)
    for each in model, plain:
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    [weight], [expected] = (each.blocks[1].cached for each in (model, plain))
    assert (weight.shape, weight.dtype, weight.is_leaf) == (expected.shape, expected.dtype, True)
    with (
        torch._C.DisableTorchFunction(),
        pytest.raises(RuntimeError, match=r"data pointer|resharded"),
    ):
        weight.data_ptr()  # as a kernel in C++ would
    torch.testing.assert_close(weight + 0, expected + 0)


class Differentiates(Block):
    def forward(self, x):
        slope = torch.func.grad(lambda h: self.branch(h).square().sum())(x.detach())
        return super().forward(x) + slope


@check
def torch_func_inside_a_forward(mesh):
    require_right(mesh, of(Differentiates))


TRANSFORMS = {
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "vjp": lambda model, x: torch.func.vjp(model, x)[1](x[:, :1])[0],
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "jacfwd": lambda model, x: torch.func.jacfwd(model)(x),
}


class WithoutNorm(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.Identity()


@check
def torch_func_of_the_model_by_its_input(mesh):
    for name, transform in TRANSFORMS.items():
        if mesh.device_type == "sim" and name in ("jvp", "jacfwd"):
            continue  # the simulator has no forward-mode differentiation, even of a plain model
        try:
            loss = lambda model, index: transform(model, batch(index)).square().sum()  # noqa: B023, E731
            require_right(mesh, of(WithoutNorm), loss)
            model, plain = sharded_twins(mesh, of(WithoutNorm))
            with unsharded(model):
                torch.testing.assert_close(loss(model, 0), loss(plain, 0))
        except Exception as error:
            raise AssertionError(name) from error


class AddsAPosition(Block):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        h = self.branch(x)
        h.register_hook(lambda gradient: gradient.mul_(3))
        return h + self.position


@check
def a_hook_scales_in_place_a_gradient_that_a_weight_shares(mesh):
    require_right(mesh, of(AddsAPosition))


@check
def a_write_in_a_backward_is_kept(mesh):
    class Decays(Block):
        def forward(self, x):
            values = self.values(self.up.weight)
            x.register_hook(torch.no_grad()(lambda _: (values().mul_(0.9), None)[1]))
            return super().forward(x)

    for values in (lambda w: lambda: w), (lambda w: lambda: w.data):
        Decays.values = staticmethod(values)
        for _ in each_size():
            model, plain = sharded_twins(mesh, of(Decays))
            for index, each in itertools.product(range(3), (model, plain)):
                squared(each, index).backward()
            for ours, expected in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(whole(ours), expected)


@check
def a_backward_does_not_undo_a_write_to_the_shards(mesh):
    class ReadsData(Block):
        def forward(self, x):
            return super().forward(x.to(self.up.bias.data.dtype))

    model, plain = sharded_twins(mesh, of(ReadsData))
    for each in model, plain:
        loss = squared(each, 0)
        each.blocks[0].up.bias.data.add_(1)
        loss.backward()
    torch.testing.assert_close(whole(model.blocks[0].up.bias), plain.blocks[0].up.bias)


@check
def saved_tensors_may_be_mutated(mesh):
    for _ in each_size():
        model, plain = sharded_twins(mesh)
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            backward_both(model, plain, mesh=mesh)
        assert_same_gradients(model, plain)


@check
def a_weight_among_the_outputs(mesh):
    class ReturnsOne(Block):
        def forward(self, x):
            return super().forward(x), self.up.weight

    class PassesItOn(Stack):
        def forward(self, x):
            return self.blocks[0](self.first(x))

    def loss(model, index):
        h, weight = model(batch(index))
        return (h @ weight.T).square().sum()

    make = partial(PassesItOn, 1, ReturnsOne)
    require_right(mesh, make, loss, reshard_after_forward=True)
    model, plain = sharded_twins(mesh, make, reshard_after_forward=True)
    with torch.no_grad():
        _, weight = model(batch(0))
    if dist.get_rank() == 0:  # reading it needs no other rank
        assert torch.equal(weight, plain.blocks[0].up.weight)


@check
def autograd_grad_of_a_unit_that_only_one_rank_has_run(mesh):
    def loss(model, rank):
        return model(batch(rank), route=[0] if rank else [0, 1]).sum()

    for _ in each_size():
        model, plain = sharded_twins(mesh)
        [ours] = torch.autograd.grad(loss(model, dist.get_rank()), model.blocks[1].up.weight)
        [expected] = torch.autograd.grad(loss(plain, 0) / mesh.size(), plain.blocks[1].up.weight)
        torch.testing.assert_close(whole(ours), expected)
        assert all(param.grad is None for param in model.parameters())


@check
def compiled_autograd(mesh):
    model, plain = sharded_twins(mesh)
    loss = squared(model, dist.get_rank())
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    (sum(squared(plain, rank) for rank in range(mesh.size())) / mesh.size()).backward()
    assert_same_gradients(model, plain)


@check
def inside_unsharded_a_model_can_be_exported_and_traced(mesh):
    model, plain = sharded_twins(mesh)
    with unsharded(model):
        made = [torch.export.export(model, (batch(0),)).module()]
        if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
            made.append(torch.jit.trace(model, (batch(0),)))
    for each in (*made, model):
        torch.testing.assert_close(each(batch(1)), plain(batch(1)))


@check
def sharding_and_steps_run_on_fake_tensors(mesh):
    for _ in each_size():
        with FakeTensorMode():
            model = shard_blocks(Stack(), mesh)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(2):
                model(torch.randn(4, WIDTH)).sum().backward()
                optimizer.step()
        assert all(param.grad.shape == param.shape for param in model.parameters())


test_check = check.on((2,), slow=[(3,), (2, 2)])
