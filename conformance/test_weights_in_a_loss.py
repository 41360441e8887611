"""A weight that a loss reads after the forward gets one process's gradient, however it is spelt."""

import copy
import ctypes
import functools
import io
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fsdp_impl import FSDPError, MixedPrecision, clip_grad_norm_, fully_shard
from support import wires
from support.checks import Checks
from support.engine import (
    WIDTH,
    Block,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    make_mesh,
    sgd,
    shard_blocks,
    sharded_twins,
    train_both,
    twins,
    whole,
)

check = Checks()


class Headless(nn.Module):
    """Its head's weight is also its first layer's, so the model and the loss both use it."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()])
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        return self.blocks[0](F.linear(x[:, :5], self.head.weight.T))


def hidden(model, index):
    """Ranks have different numbers of rows, and so of chunks."""
    return model(batch(index, shape=(2 + index % 3, WIDTH)))


def score(logits):
    return logits.logsumexp(-1).sum()


def full(weight, **options):
    return weight.full_tensor(**options) if isinstance(weight, DTensor) else weight


class Fused(Function):
    """Adds up the weight's gradient in its forward, in the way that `add` does."""

    @staticmethod
    def forward(ctx, h, weight, add):
        of_weight, of_h = torch.zeros_like(weight), torch.zeros_like(h)
        for index, row in enumerate(h.split(1)):
            slope = (row @ weight.t()).softmax(-1)
            of_h[index], of_weight = slope @ weight, add(of_weight, slope.t(), row)
        ctx.save_for_backward(of_h, of_weight)
        return score(h @ weight.t())

    @staticmethod
    def backward(ctx, gradient):
        of_h, of_weight = ctx.saved_tensors
        return of_h * gradient, of_weight.mul_(gradient), None


def add_by_rows(total, left, right):
    for start in (0, 3):
        total[start : start + 3] += left[start : start + 3] @ right
    return total


class Product(Function):
    """Reads the weight again in its backward."""

    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h @ weight

    @staticmethod
    def backward(ctx, gradient):
        h, weight = ctx.saved_tensors
        return gradient @ weight.t(), h.t() @ gradient


class GathersInside(Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight := full(weight).detach())
        return h @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        h, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ h


def in_chunks(loss):
    return lambda h, w: sum(loss(chunk, w) for chunk in h.split(1))


def product(h, w):
    return score(h @ w.T)


# A rank may read the weight in these ways as often as it likes.
LENT = {
    "@": product,
    "linear": lambda h, w: score(F.linear(h, w)),
    "einsum": lambda h, w: score(torch.einsum("nd,vd->nv", h, w)),
    "cast": lambda h, w: score(h @ w.clone().contiguous().to(h).t()),
    "detached": lambda h, w: product(h, w.detach()) + product(h.detach(), w),
    "+=": lambda h, w: Fused.apply(h, w, lambda total, a, b: total.add_(a @ b)),
    "addmm_": lambda h, w: Fused.apply(h, w, lambda total, a, b: total.addmm_(a, b)),
    "out=": lambda h, w: Fused.apply(h, w, lambda t, a, b: torch.addmm(t, a, b, out=t)),
    "checkpoint": lambda h, w: checkpoint(product, h, w, use_reentrant=False),
}
OTHERS = {
    "full_tensor": lambda h, w: in_chunks(product)(h, full(w)),
    "redistribute": lambda h, w: product(h, everywhere(w)),
    "vocabulary in chunks": lambda h, w: score(torch.cat([h @ c.T for c in w.split(2)], 1)),
    "rows": lambda h, w: (h * w[torch.arange(len(h))]).sum(),
    "normalised": lambda h, w: product(h, F.normalize(w, dim=1)),
    "scaled by its norm": lambda h, w: score(h * w.norm()),
    "Function of the full tensor": lambda h, w: LENT["+="](h, full(w)),
    "Function of a view": lambda h, w: score(Product.apply(h, w.T)),
    "Function that gathers": lambda h, w: score(GathersInside.apply(h, w)),
    "Function that adds by rows": lambda h, w: Fused.apply(h, w, add_by_rows),
    "reentrant checkpoint": lambda h, w: checkpoint(product, h, w, use_reentrant=True),
    "penalty": lambda h, w: LENT["+="](h, w) + w.square().sum() + full(w.norm()),
    "own placements": lambda h, w: product(h, full(w, grad_placements=averaged(w))),
    "own DTensors": lambda h, w: score(of_dtensors(h, w)),
}


def by_torch_func(h, w):
    return torch.func.grad_and_value(product, argnums=(0, 1))(h, w)


class Differentiates(Function):
    """As Liger's chunked losses do."""

    @staticmethod
    def forward(ctx, h, weight):
        (of_h, of_weight), value = by_torch_func(h, weight)
        ctx.save_for_backward(of_h, torch.zeros_like(weight).add_(of_weight))
        return value

    backward = Fused.backward


def in_place_sum(h, w):
    total = w.square().sum() * len(h)
    total += w.sum() * h.detach().mean()
    return total + h.sum()


# FSDP2 leaves the root's weights whole, so these may meet a rank's own numbers.
AS_ON_FSDP2 = {
    "multiplier": lambda h, w: h.sum() + (w.exp() * h.detach().mean()).sum(),
    "multiplier, guarded": lambda h, w: h.sum() + full((w.exp() * h.detach().mean()).sum()),
    "count": lambda h, w: h.sum() + w.square().sum() * len(h),
    "own row": lambda h, w: h.sum() + w[len(h)].square().sum(),
    "in place": in_place_sum,
    "baseline": lambda h, w: (h * (h.detach()[:1].expand_as(w) - w.detach()).sum(0)).sum(),
    "number": lambda h, w: product(h, w) / w.norm().item() * w.detach().tolist()[-1][0],
    "torch.func": lambda h, w: by_torch_func(h, w)[1],
    "torch.func in a Function": Differentiates.apply,
    "vmap": lambda h, w: score(torch.vmap(lambda row: w @ row)(h)),
}


def everywhere(w):
    if isinstance(w, DTensor):
        return w.redistribute(placements=[Replicate()] * w.device_mesh.ndim).to_local()
    return w


def averaged(w):
    return [Partial("avg")] * w.device_mesh.ndim if isinstance(w, DTensor) else None


def of_dtensors(h, w):
    """Every rank computes the logits of all, so it scales the weight's gradient itself."""
    if not isinstance(w, DTensor):
        return h[:2] @ w.T
    mesh = w.device_mesh
    w = w / mesh.size() + (w - w / mesh.size()).detach()
    cut = [Shard(0)] * mesh.ndim
    return (DTensor.from_local(h[:2], mesh, cut) @ w.T).redistribute(placements=cut).to_local()


def by_name(model):
    """After a forward, the root's weight."""
    return model.head.weight


def sharded(model):
    return next(model.head.parameters())


def on_head(loss, read=by_name):
    return lambda model, index: loss(hidden(model, index), read(model))


def require_right(mesh, losses, reads=(by_name, sharded), **options):
    for read in reads:
        model, plain = sharded_twins(mesh, Headless, **options)
        for name, loss in losses.items():
            try:
                train_both(model, plain, 1, on_head(loss, read))
            except Exception as error:
                raise AssertionError(f"{name}, {read.__name__}") from error


@check
def ranks_read_the_weight_once_for_each_of_their_chunks(mesh):
    require_right(mesh, {name: in_chunks(loss) for name, loss in LENT.items()})


@check
def every_other_spelling(mesh):
    require_right(mesh, OTHERS)


@check
def on_each_path_with_a_head_that_is_a_unit(mesh):
    for _ in each_path():
        model, plain = twins(Headless)
        fully_shard(model.head, mesh=mesh, reshard_after_forward=True)
        train_both(shard_blocks(model, mesh), plain, 2, on_head(in_chunks(product)))
    wires.use(wire=wires.WatchedWire)
    wires.use_sizes()


@check
def offloaded(mesh):
    losses = {"@": product, "+=": LENT["+="], "full_tensor": OTHERS["full_tensor"]}
    require_right(mesh, losses, offload_policy=CPUOffloadPolicy())


@check
def it_costs_no_more_messages_than_a_head_inside_the_forward(mesh):
    model, _ = sharded_twins(mesh, Headless)
    logs = []
    for loss in (lambda h, w: score(h), lambda h, w: score(h), in_chunks(LENT["linear"])):
        with wires.recording() as log, torch.profiler.profile() as profile:
            on_head(loss)(model, dist.get_rank()).backward()
        assert not [e.name for e in profile.events() if "c10d_functional" in e.name]
        logs.append(log)
    assert logs[2] == logs[1]
    assert bool(logs[1]) == (mesh.size() > 1)


@check
def with_a_bias_that_only_the_loss_reads_and_a_rank_that_reads_nothing(mesh):
    def loss(model, index):
        h = hidden(model, index)
        return score(h if index == 1 else h @ model.head.weight.T + model.head.bias)

    train_both(*sharded_twins(mesh, Headless), 2, loss)


@check
def a_checkpointed_loss_reads_the_weight_from_its_module(mesh):
    def loss(model, index):
        def part(chunk):
            return score(F.linear(chunk, model.head.weight, model.head.bias))

        return sum(checkpoint(part, c, use_reentrant=False) for c in hidden(model, index).split(1))

    train_both(*sharded_twins(mesh, Headless), 2, loss)


@check
def each_chunk_has_a_backward_of_its_own(mesh):
    def backward(model, index, scale):
        h = hidden(model, index)
        leaf = h.detach().requires_grad_()
        for chunk in leaf.split(1):
            (product(chunk, model.head.weight) * scale).backward()
        h.backward(leaf.grad)

    model, plain = sharded_twins(mesh, Headless)
    for _ in range(2):
        backward(model, dist.get_rank(), 1)
        for rank in range(mesh.size()):
            backward(plain, rank, 1 / mesh.size())
        assert_same_gradients(model, plain)


@check
def a_model_that_has_changed_lends_its_present_weights(mesh):
    model, plain = sharded_twins(mesh, Headless)
    graphs = []  # which keep alive what the model was
    for step in range(3):
        graphs.append(hidden(model, 0))
        model.add_module(f"spare{step}", nn.Identity())
        train_both(model, plain, 1, on_head(in_chunks(product)))


@check
def only_the_head_is_trained(mesh):
    def loss(model, index):
        return product(hidden(model, index).detach(), model.head.weight)

    train_both(*sharded_twins(mesh, Headless), 2, loss)


@check
def with_no_forward_or_before_it(mesh):
    def before(model, index):
        weight = full(model.head.weight)
        return product(hidden(model, index), weight)

    model, plain = sharded_twins(mesh, Headless)
    train_both(model, plain, 1, lambda model, index: product(batch(index), model.head.weight))
    train_both(model, plain, 2, before)


@check
def under_no_sync_with_clipping(mesh):
    model, plain = sharded_twins(mesh, Headless)
    for step, loss in enumerate([product, OTHERS["full_tensor"], LENT["+="]]):
        with model.no_sync() if step < 2 else nullcontext():
            backward_both(model, plain, step, on_head(loss))
    assert_same_gradients(model, plain)
    expected = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.testing.assert_close(clip_grad_norm_(model.parameters(), 1.0), expected)


@check
def hooks_and_autograd_grad_see_the_whole_gradient_once(mesh):
    for loss in (in_chunks(LENT["checkpoint"]), OTHERS["penalty"], OTHERS["Function of a view"]):
        model, plain = sharded_twins(mesh, Headless)
        seen = []
        model.head.weight.register_hook(seen.append)
        backward_both(model, plain, 0, on_head(loss))
        [returned] = torch.autograd.grad(on_head(loss)(model, dist.get_rank()), sharded(model))
        assert len(seen) == 2
        for gradient in (*seen, returned, model.head.weight.grad):
            torch.testing.assert_close(whole(gradient), plain.head.weight.grad, rtol=1e-9, atol=0)


@check
def a_penalty_on_shards_can_be_differentiated_twice(mesh):
    model, plain = sharded_twins(mesh, Headless)
    for w in (model.head.weight, plain.head.weight):
        penalty = full(w).pow(3).sum() + full(w.pow(4).sum())
        [slope] = torch.autograd.grad(penalty, w, create_graph=True)
        full(slope).square().sum().backward()
    assert_same_gradients(model, plain)


@check
def reproducible_gradients_have_the_same_bits_on_another_mesh(mesh):
    found = []
    for each in (mesh, make_mesh((mesh.size(), 1))):
        model, _ = sharded_twins(each, Headless, reproducible=True)
        for loss in (in_chunks(product), OTHERS["full_tensor"], LENT["+="]):
            on_head(loss)(model, dist.get_rank()).backward()
        found.append(whole(model.head.weight.grad))
    assert torch.equal(*found)


@check
def summed_gradients_count_a_penalty_once(mesh):
    for loss in (product, OTHERS["full_tensor"], OTHERS["normalised"]):
        model, plain = sharded_twins(mesh, Headless, grad_reduction="sum")
        (on_head(loss)(model, dist.get_rank()) + full(sharded(model).norm())).backward()
        total = sum(on_head(loss)(plain, rank) for rank in range(mesh.size()))
        (total + plain.head.weight.norm()).backward()
        assert_same_gradients(model, plain)


@check
def under_mixed_precision_the_loss_gets_the_forwards_weight(mesh):
    class WithHead(Headless):
        def forward(self, x):
            return product(super().forward(x), self.head.weight)

    policy = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, _ = sharded_twins(mesh, Headless, torch.float32, mp_policy=policy)
    inside, _ = sharded_twins(mesh, WithHead, torch.float32, mp_policy=policy)
    on_head(product)(model, dist.get_rank()).backward()
    hidden(inside, dist.get_rank()).backward()
    assert torch.equal(whole(model.head.weight.grad), whole(inside.head.weight.grad))


@check
def an_evaluation_sees_a_write_since_its_forward(mesh):
    model, plain = sharded_twins(mesh, Headless)
    found = []
    with torch.no_grad():
        for each in (model, plain):
            h = hidden(each, dist.get_rank())
            before = in_chunks(product)(h, each.head.weight)
            each.head.weight.data.mul_(2)
            found.append(torch.stack([before, product(h, each.head.weight)]))
    torch.testing.assert_close(*found, rtol=1e-9, atol=0)


@check
def a_compiled_loss(mesh):
    compiled = torch.compile(lambda h, w: product(h[:2], w), backend="aot_eager", dynamic=True)
    train_both(*sharded_twins(mesh, Headless), 1, on_head(compiled))


@check
def adding_a_ranks_own_gradient_to_the_shards_is_refused(mesh):
    class AddsItself(Product):
        @staticmethod
        def backward(ctx, gradient):
            h, weight = ctx.saved_tensors
            weight.grad.add_(h.t() @ gradient)

    model, plain = sharded_twins(mesh, Headless)
    backward_both(model, plain, 0, on_head(product))
    loss = score(AddsItself.apply(hidden(model, 0)[:, :5], sharded(model)))
    with pytest.raises(FSDPError, match="this rank's own results"):
        loss.backward()
    assert_same_gradients(model, plain)


@check
def the_roots_weights_meet_a_ranks_own_numbers(mesh):
    require_right(mesh, AS_ON_FSDP2)


class Boxed(Product):
    boxed_grads_call = True

    @staticmethod
    def backward(ctx, gradient):
        return Product.backward(ctx, gradient[0] if isinstance(gradient, list) else gradient)


class KeepsAClone(Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.h, ctx.weight = h.detach(), weight.clone()
        return h @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, gradient.T @ ctx.h


@check
def functions_that_box_their_gradients_or_keep_a_clone(mesh):
    losses = {
        "boxed": lambda h, w: score(Boxed.apply(h, w.T)),
        "clone": lambda h, w: score(KeepsAClone.apply(h, w)),
    }
    require_right(mesh, losses)


@check
def by_name_the_roots_weight_is_as_free_as_on_fsdp2(mesh):
    losses = {
        "some rows": lambda h, w: h.sum() + sum(w[row].square().sum() for row in range(len(h))),
        "guarded, in chunks": in_chunks(lambda h, w: product(h, full(w))),
        "unguarded, in chunks": in_chunks(
            lambda h, w: product(h, w.full_tensor() if hasattr(w, "full_tensor") else w)
        ),
        "one rank's penalty": lambda h, w: h.sum() + (w.norm() if len(h) == 2 else 0),
    }
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
        script = torch.jit.CompilationUnit("def product(h, w):\n    return h @ w.t()\n").product
        losses["TorchScript"] = lambda h, w: score(script(h, w))
    require_right(mesh, losses, [by_name])
    model, plain = sharded_twins(mesh, Headless)
    for loss, mode in itertools.product(losses.values(), (torch.no_grad, torch.inference_mode)):
        with mode():
            found = [on_head(loss)(each, dist.get_rank()) for each in (model, plain)]
        torch.testing.assert_close(*found, rtol=1e-9, atol=0)


@check
def after_an_evaluation_a_module_gives_its_weight_under_no_grad_alone(mesh):
    (model, plain), (other, _) = sharded_twins(mesh, Headless), sharded_twins(mesh, Headless)
    with torch.no_grad():
        kept = [hidden(model, 0), hidden(other, 0)][: dist.get_rank()]  # noqa: F841
        for row in range(dist.get_rank() + 1):
            assert torch.equal(model.head.weight[row], plain.head.weight[row])
        assert torch.equal(model.head.weight.full_tensor(), plain.head.weight)
    assert model.head.weight is sharded(model)


@check
def ranks_call_the_head_once_for_each_of_their_chunks(mesh):
    def loss(model, index):
        return sum(score(model.head(chunk)) for chunk in hidden(model, index).split(1))

    for is_unit in False, True:
        model, plain = twins(Headless)
        if is_unit:
            fully_shard(model.head, mesh=mesh, reshard_after_forward=False)
        train_both(shard_blocks(model, mesh), plain, 2, loss)
        with torch.no_grad():
            torch.testing.assert_close(*(loss(each, dist.get_rank()) for each in (model, plain)))
            sharded(model).to_local().mul_(2), plain.head.weight.mul_(2)
            torch.testing.assert_close(model.head(batch(0)), plain.head(batch(0)))


class InTiles(Function):
    """Has a backward for each row in its forward, as DeepSpeed's fused loss does."""

    @staticmethod
    def forward(ctx, h, head, scale):
        ctx.rows = [row.detach().requires_grad_() for row in h.split(1)]
        with torch.enable_grad():
            losses = [score(head(row)) for row in ctx.rows]
            for loss in losses:
                (loss * scale).backward()
        return sum(losses)

    @staticmethod
    def backward(ctx, _):
        return torch.cat([row.grad for row in ctx.rows]), None, None


@check
def a_forward_has_a_backward_for_each_of_a_ranks_tiles(mesh):
    class WithLoss(Headless):
        scale = 1

        def forward(self, x):
            return InTiles.apply(super().forward(x), self.head, self.scale)

    model, plain = sharded_twins(mesh, WithLoss)
    plain.scale = 1 / mesh.size()
    train_both(model, plain, 2, hidden)


@check
def a_penalty_leaves_out_a_weight_by_its_identity(mesh):
    def loss(model, index):
        h = hidden(model, index)
        return h.sum() + sum(
            p.square().sum() for p in model.parameters() if p is not by_name(model)
        )

    train_both(*sharded_twins(mesh, Headless), 2, loss)


@check
def a_weight_that_was_read_by_name_has_the_shards_gradient_afterwards(mesh):
    model, plain = sharded_twins(mesh, Headless)
    backward_both(model, plain, 0, on_head(product))
    kept = []

    def loss(model, index):
        h = hidden(model, index)
        model.head.weight.grad = None
        kept.append(model.head.weight)
        return product(h, kept[-1])

    backward_both(model, plain, 1, loss)
    assert_same_gradients(model, plain)
    assert kept[0].grad is sharded(model).grad is not None


@check
def under_mixed_precision_edits_after_an_evaluation_are_exact(mesh):
    policy = MixedPrecision(param_dtype=torch.bfloat16)
    model, plain = sharded_twins(mesh, Headless, torch.float32, mp_policy=policy)

    def restore(weight):
        backup = weight.clone()
        weight.zero_()
        weight.copy_(backup)

    def by_a_shard(weight):
        weight.copy_(average.pop(0).lerp_(weight, 0.3))

    average = [sharded(each).detach().clone() for each in (model, plain)]
    edits = [
        restore,
        by_a_shard,
        lambda w: w.data.mul_(3),
        lambda w: w.__setitem__(1, 0.1),
        nn.init.normal_,
    ]
    for edit, each in itertools.product(edits, (model, plain)):
        with torch.no_grad():
            each(batch(0, torch.float32))
            torch.manual_seed(1)
            edit(each.head.weight)
        if each is plain:
            assert torch.equal(whole(sharded(model)), plain.head.weight)


@check
def a_loss_in_one_graph_reads_the_weight_from_its_module(mesh):
    def loss(model, h):
        return product(h[:2], model.head.weight)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=False)
    model, plain = sharded_twins(mesh, Headless)
    train_both(model, plain, 2, lambda m, i: (compiled if m is model else loss)(m, hidden(m, 0)))


@check
def a_function_takes_rows_of_a_shard_for_each_of_its_chunks(mesh):
    class ByRows(Product):
        @staticmethod
        def forward(ctx, h, weight):
            ctx.save_for_backward(h, weight)
            return torch.cat(
                [row[:, :2] @ weight[:2] + row[:, 2:] @ weight[2:] for row in h.split(1)]
            )

    require_right(mesh, {"rows": lambda h, w: score(ByRows.apply(h[:, :5], w))})


@check
def ranks_that_gather_a_shard_unequally_often_are_refused(mesh):
    model, _ = sharded_twins(mesh, Headless)
    if mesh.size() > 1:
        with pytest.raises(FSDPError, match="Run that line on every rank"):
            h = hidden(model, 0)
            for _ in range(1 + (dist.get_rank() == 0)):
                loss = product(h, sharded(model).full_tensor())
            loss.backward()


@check
def by_name_a_weight_is_whole_from_a_forward_until_its_backward(mesh):
    model, plain = twins(Headless)
    fully_shard(model.blocks[0].up, mesh=mesh, reshard_after_forward=False)
    block = shard_blocks(model, mesh).blocks[0]
    for end in (Tensor.backward, lambda _: sgd(model.parameters()).step()):
        loss = hidden(model, 0).sum()
        assert torch.equal(model.head.weight, plain.head.weight)
        kinds = [isinstance(m.weight, DTensor) for m in (model.head, block.up, block.down)]
        assert kinds == [False, False, True]
        assert all(isinstance(param, DTensor) for param in model.parameters())
        end(loss)
        assert model.head.weight is sharded(model)
        model.zero_grad()


@check
def what_full_tensor_gave_does_not_follow_later_steps(mesh):
    model, plain = sharded_twins(mesh, Headless)
    hidden(model, 0)
    then, expected = model.head.weight.full_tensor(), plain.head.weight.detach().clone()
    train_both(model, plain, 2, on_head(product))
    assert torch.equal(then, expected)


@check
def autograd_grad_of_the_weight_by_name_is_this_ranks_own(mesh):
    found = []
    for model in sharded_twins(mesh, Headless):
        loss = on_head(product)(model, dist.get_rank())
        found += torch.autograd.grad(loss, model.head.weight)
        dist.all_reduce(found[-1])
    torch.testing.assert_close(*found, rtol=1e-9, atol=0)


@check
def a_write_by_name_after_a_forward_is_kept(mesh):
    for write in (nn.init.zeros_, lambda w: w.data.mul_(2), lambda w: w.detach()[-1].fill_(3)):
        for then in (lambda m: m.state_dict(), lambda m: sgd(m.parameters()).step(), id):
            model, plain = sharded_twins(mesh, Headless)
            for each in model, plain:
                hidden(each, 0)
                write(each.head.weight)
                then(each)
            train_both(model, plain, 1, on_head(product))


@check
def zero_grad_discards_what_a_loss_alone_has_given_the_weight(mesh):
    model, plain = sharded_twins(mesh, Headless)
    for owner in (model, sgd(model.parameters())):
        product(hidden(model, 0).detach(), model.head.weight).backward()
        owner.zero_grad()
        train_both(model, plain, 1, on_head(product))


@check
def an_optimizer_that_is_given_the_weight_by_name_is_refused(mesh):
    model, _ = sharded_twins(mesh, Headless)
    loss = hidden(model, 0).sum()
    optimizer = sgd([model.head.weight])
    loss.backward()
    with pytest.raises(FSDPError, match=r"gathered copy of head\.weight"):
        optimizer.step()


@check
def one_rank_alone_logs_the_roots_weight_after_an_evaluation(mesh):
    model, plain = sharded_twins(mesh, Headless)
    reads = [
        lambda w: w.norm(),
        lambda w: w.data.float().abs().max(),
        lambda w: (w * w).mean(),
        torch.std,
    ]
    with torch.no_grad():
        hidden(model, 0)
        for read in reads if dist.get_rank() == 0 else ():
            assert read(model.head.weight).item() == read(plain.head.weight).item()
    if dist.get_rank() == 0:
        for read in reads:
            assert read(model.head.weight).item() == read(plain.head.weight).item()
    model.state_dict()["head.weight"].to_local().data.mul_(2)  # which nothing sees
    assert model.head.weight.norm().item() == pytest.approx(2 * plain.head.weight.norm().item())


@check
def under_mixed_precision_it_logs_the_rounded_weight_and_edits_stay_exact(mesh):
    policy = MixedPrecision(param_dtype=torch.bfloat16)
    model, plain = sharded_twins(mesh, Headless, torch.float32, mp_policy=policy)
    rounded = plain.head.weight.bfloat16().float()
    with torch.no_grad():
        model(batch(0, torch.float32))
    reads = Tensor.norm, Tensor.std, lambda w: (w * w).mean(), lambda w: w.data.abs().sum()
    reads = reads if dist.get_rank() == 0 and mesh.size() > 1 else ()
    logged = [read(model.head.weight).item() for read in reads]
    assert model.head.weight.tolist() == plain.head.weight.tolist()
    for weight in model.head.weight, plain.head.weight:
        weight.data.div_(weight.data.std())
    torch.testing.assert_close(whole(sharded(model)), plain.head.weight)
    torch.testing.assert_close(logged, [read(rounded).item() for read in reads])


@check
def an_inner_units_weight_meets_a_ranks_own_numbers(mesh):
    def times(count):
        return torch.tensor(count, dtype=torch.float64)

    penalties = {
        "count": lambda n, w, b: w.square().sum() * n,
        "count as a tensor": lambda n, w, b: w.square().sum() * times(n),
        "inside": lambda n, w, b: (w * n).square().sum() + 0.1 * b.norm(),
        "sum, divided": lambda n, w, b: full(sum(p.square().sum() for p in (w, b)) / n),
        "own row": lambda n, w, b: w[n].square().sum(),
    }
    for reduction, (name, penalty) in itertools.product(("mean", "sum"), penalties.items()):
        model, plain = sharded_twins(mesh, Headless, grad_reduction=reduction)

        def loss(model, index, penalty=penalty):
            h, up = hidden(model, index), model.blocks[0].up
            return (h.sum() + penalty(len(h), up.weight, up.bias)) / len(h)

        loss(model, dist.get_rank()).backward()
        total = sum(loss(plain, rank) for rank in range(mesh.size()))
        (total / (mesh.size() if reduction == "mean" else 1)).backward()
        try:
            assert_same_gradients(model, plain)
        except AssertionError as error:
            raise AssertionError(f"{name}, {reduction}") from error


@check
def a_kernel_gets_the_address_of_the_whole(mesh):
    class Kernel(Function):
        @staticmethod
        def forward(ctx, weight):
            values = (ctypes.c_double * weight.numel()).from_address(weight.data_ptr())
            return torch.tensor(list(values))

    if mesh.device_type == "cpu":
        model, plain = sharded_twins(mesh, Headless)
        hidden(model, 0)
        for read in by_name, sharded:
            assert torch.equal(Kernel.apply(read(model)), Kernel.apply(plain.head.weight))


@check
def a_penalty_on_a_weight_with_one_row(mesh):
    def loss(model, index):
        penalty = sum(param.square().sum() for param in model.head.parameters())
        return penalty + model(batch(index)).sum()

    adam = functools.partial(torch.optim.Adam, lr=0.01)
    train_both(*sharded_twins(mesh), loss=loss, mesh=mesh, optimizer=adam)


@check
def a_penalty_from_before_the_forward_with_ranks_on_different_paths(mesh):
    def loss(model, index):
        penalty = sum(param.square().sum() for param in model.parameters()) / 100
        return penalty + model(batch(index), [0, 1, 2, 1][: 1 + 3 * (index % 2)]).square().mean()

    for _ in each_path():
        train_both(*sharded_twins(mesh), 2, loss)
    wires.use(wire=wires.WatchedWire)
    wires.use_sizes()


@check
def a_weight_that_was_read_by_name_takes_writes_after_the_backward(mesh):
    writes = [lambda w: w.clamp_(-0.1, 0.1), lambda w: w[1].zero_(), lambda w: w.data.mul_(2)]
    for write in writes:
        model, plain = sharded_twins(mesh, Headless)
        for each in model, plain:
            h, weight = hidden(each, 0), each.head.weight
            product(h, weight).backward()
            with torch.no_grad():
                write(weight)
            sgd(each.parameters()).step()
        assert_same_weights(model, plain)


@check
def a_rounded_weight_can_be_saved_and_copied(mesh):
    policy = MixedPrecision(param_dtype=torch.bfloat16)
    model, plain = sharded_twins(mesh, Headless, torch.float32, mp_policy=policy)
    with torch.no_grad():
        model(batch(0, torch.float32))
        torch.save(copy.deepcopy(model.head.weight.clone()), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), plain.head.weight.bfloat16())


test_check = check.on((2,), slow=[(1,), (3,), (2, 2)])
