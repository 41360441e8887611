"""Layers with habits: in a forward, a weight must pass for the parameter that it stands for."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from fsdp_impl import FSDPError, FSDPModule, MixedPrecision
from support import wires
from support.engine import (
    WIDTH,
    Block,
    Stack,
    assert_same_weights,
    batch,
    each_path,
    sharded_twins,
    squared,
    train_both,
)


class Recompute(Function):
    """A hand-written checkpoint, which takes the parameters as inputs."""

    @staticmethod
    def forward(ctx, function, by_autograd, x, *params):
        ctx.function, ctx.params = function, None if by_autograd else params
        ctx.save_for_backward(x, *params * by_autograd)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, *params = ctx.saved_tensors
        with torch.enable_grad():
            y = ctx.function(x := x.detach().requires_grad_())
        wanted = [x, *(ctx.params or params)]
        return None, None, *torch.autograd.grad(y, wanted, gradient, allow_unused=True)


class RecomputesWithKeptParameters(Block):
    def forward(self, x):
        return x + Recompute.apply(self.branch, False, x, *self.parameters())


class RecomputesWithSavedParameters(Block):
    def forward(self, x):
        return x + Recompute.apply(self.branch, True, x, *self.parameters())


class Multiply(Function):
    """`x @ weight.T`, where `deliver` says what becomes of the weight's gradient."""

    @staticmethod
    def forward(ctx, x, weight, deliver):
        ctx.save_for_backward(x, weight)
        ctx.deliver = deliver
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, ctx.deliver(weight, gradient.T @ x), None


class TwoProducts(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 3) for _ in range(2))

    def forward(self, x):
        return Multiply.apply(Multiply.apply(x, self.a, self.deliver).tanh(), self.b, self.deliver)


class SharesABuffer(TwoProducts):
    buffers_by_dtype = {}  # noqa: RUF012

    def deliver(self, weight, gradient):
        if not isinstance(self, FSDPModule):  # the reference uses each weight once for each rank
            return gradient
        return self.buffers_by_dtype.setdefault(weight.dtype, gradient.clone()).copy_(gradient)


class AddsToGrad(TwoProducts):
    def deliver(self, weight, gradient):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.add_(gradient)


class ReadsAnAttributeInItsBackward(TwoProducts):
    def forward(self, x):
        self.a.rate = 0.5
        return super().forward(x)

    def deliver(self, weight, gradient):
        return gradient * getattr(weight, "rate", 1)


class HooksOnce(Block):
    handle = None

    def forward(self, x):
        if self.handle is None:
            self.handle = self.up.weight.register_hook(lambda gradient: gradient.tril())
        return super().forward(x)


class MarksOnce(Block):
    marked = False

    def forward(self, x):
        if not self.marked:
            self.marked, self.up.weight.gain = True, 2
        return x + self.branch(x) * getattr(self.up.weight, "gain", 1)


class AsksForTheType(Block):
    def forward(self, x):
        weight = self.norm.weight
        is_parameter = isinstance(weight, nn.Parameter) and weight.is_leaf and not weight.grad_fn
        return super().forward(x) * (weight if is_parameter else 1)


class CachesByVersion(Block):
    version = None

    def forward(self, x):
        if self.version != self.norm.weight._version:
            self.version, self.cached = self.norm.weight._version, self.norm.weight.detach() ** 2
        return super().forward(x) * self.cached


class KeepsAReference(Block):
    kept = None

    def forward(self, x):
        self.kept = self.kept or [self.norm.bias]
        return super().forward(x) + self.kept[0] * x


class KeepsAnAlias(Block):
    kept = None

    def forward(self, x):
        self.kept = self.kept or [self.up.weight.detach().T[:, 0], self.norm.weight.data]
        return super().forward(x) + self.kept[0] * x * self.kept[1]


class TiesInItsForward(Block):
    def __init__(self):
        super().__init__()
        self.plain = nn.Identity()

    def forward(self, x):
        self.alias = self.plain.alias = self.norm.weight
        return super().forward(x) * self.alias * self.plain.alias


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = [shift]

    def forward(self, weight):
        return weight + self.shift[0]


class ParametrizesForOneCall(Block):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 10, bias=False)  # or torch would move the weight behind it

    def forward(self, x):
        parametrize.register_parametrization(self.up, "weight", Shifted(self.norm.bias))
        try:
            return super().forward(x)
        finally:
            parametrize.remove_parametrizations(self.up, "weight", leave_parametrized=False)


class FreezesForOneCall(Block):
    def forward(self, x):
        first = self.branch(x)
        self.up.requires_grad_(False)
        second = self.branch(x)
        self.up.requires_grad_(True)
        return super().forward(x) + first * second


class MergesAnAdapter(Block):
    """As peft's LoRA on torch's attention layer does."""

    def __init__(self):
        super().__init__()
        self.up.requires_grad_(False)

    def forward(self, x):
        delta, weight = self.norm.bias + 0.25, self.up.weight
        del self.up.weight
        self.up.weight = weight.data + delta
        y, unmerged = super().forward(x), self.up.weight.data - delta.detach()
        del self.up.weight
        self.up.weight, self.up.bias = (
            nn.Parameter(unmerged, False),
            self.up._parameters.pop("bias"),
        )
        return y


class CopiesItself(Block):
    def forward(self, x):
        return super().forward(x) * copy.deepcopy(self.norm.weight).detach()


HABITS = [
    RecomputesWithKeptParameters,
    RecomputesWithSavedParameters,
    SharesABuffer,
    AddsToGrad,
    ReadsAnAttributeInItsBackward,
    HooksOnce,
    MarksOnce,
    AsksForTheType,
    CachesByVersion,
    KeepsAReference,
    KeepsAnAlias,
    TiesInItsForward,
    ParametrizesForOneCall,
    FreezesForOneCall,
    MergesAnAdapter,
    CopiesItself,
]


class InPlaceSGD(torch.optim.Optimizer):
    """Unlike the tests' usual one, it moves a plain parameter's version as stock ones do."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.sub_(param.grad, alpha=0.05)


def twice(model, index):
    return squared(model, index) + squared(model, index + 50)


@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_a_layer_trains_as_in_one_process(ranks, habit):
    def body():
        # One process is right with a shared buffer only if it uses each weight once.
        again = squared if habit is SharesABuffer else twice
        for loss, _ in zip((squared, squared, again, again), each_path(), strict=True):
            train_both(*sharded_twins(make=lambda: Stack(2, habit)), 3, loss, None, InPlaceSGD)

    ranks(2, body)


@pytest.mark.parametrize("by_autograd", [False, True])
def test_a_hand_written_checkpoint_around_units(ranks, by_autograd):
    class Around(Stack):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = Recompute.apply(block, by_autograd, x, *block.parameters())
            return self.head(x)

    def body():
        for _ in each_path():
            train_both(*sharded_twins(make=Around))

    ranks(2, body)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("habit", [KeepsAReference, AddsToGrad, SharesABuffer])
def test_habits_under_torchs_checkpoint(ranks, habit, reentrant):
    class Around(Stack):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return self.head(x)

    def body():
        for _ in each_path():
            model, _ = sharded_twins(make=lambda: Around(2, habit))
            # torch's own hooks hide a saved parameter from a Function, so this runs without them.
            torch.manual_seed(0)
            train_both(model, Stack(2, habit).double())

    ranks(2, body)


def test_a_hand_written_checkpoint_may_freeze_its_parameters(ranks):
    class Freezing(RecomputesWithKeptParameters):
        def branch(self, x):
            self.up.requires_grad_(False).requires_grad_(True)
            return super().branch(x)

    def body():
        train_both(*sharded_twins(make=lambda: Stack(1, Freezing)))

    ranks(2, body)


def test_an_adapter_is_merged_and_unmerged_under_mixed_precision(ranks):
    class Replacing(MergesAnAdapter):
        def forward(self, x):
            self.up.weight = nn.Parameter(self.up.weight * 1.1, False)
            return x

    def body():
        policy = MixedPrecision(torch.bfloat16)
        model, plain = sharded_twins(make=lambda: Stack(1, MergesAnAdapter), mp_policy=policy)
        model(batch(0)).sum().backward()
        assert_same_weights(model, plain)
        model, _ = sharded_twins(make=lambda: Stack(1, Replacing), mp_policy=policy)
        with pytest.raises(FSDPError, match=r"wrote to blocks\.0\.up\.weight"):
            model(batch(0))
            model.state_dict()

    ranks(2, body)


def test_a_kept_weight_is_current_before_its_unit_runs(ranks):
    class ReadsEarly(Stack):
        def forward(self, x):
            kept = self.blocks[-1].kept
            return super().forward(x + kept[0] if kept else x)

    def body():
        for _ in each_path():
            model, plain = sharded_twins(make=lambda: ReadsEarly(block=KeepsAReference))
            model(batch(0)), plain(batch(0))
            train_both(model, plain)

    ranks(2, body)


@pytest.mark.parametrize(("audit", "found_in"), [("always", 3), ("sampled", 3), ("off", None)])
def test_the_audit_is_an_option(ranks, monkeypatch, audit, found_in):
    def body():
        model, _ = sharded_twins()
        for forward in range(1, 6):
            if forward == 3:
                model.first.register_forward_hook(lambda m, *_: m.weight[:].data.zero_()[0])
            try:
                model(batch(0))
                model.state_dict()
            except FSDPError:
                return forward

    monkeypatch.setenv("FSDP_IMPL_AUDIT", audit)
    assert ranks(2, body) == [found_in] * 2


def test_units_share_a_dict_under_an_input_cast(ranks):
    class Noting(Block):
        def forward(self, x, notes):
            notes["sum"] = notes["sum"] + x.sum()
            notes["seen"].append(x.dtype)
            del notes["unseen"][id(self)]
            return super().forward(x)

    class Sharing(Stack):
        def forward(self, x):
            one = x.new_ones((), dtype=torch.float64)
            notes = {"sum": 0 * one, "seen": [one], "unseen": {id(b): one for b in self.blocks}}
            for block in self.blocks:
                block(x, notes=notes)
            return notes, one

    def body():
        policy = MixedPrecision(torch.float32, cast_forward_inputs=True)
        model, _ = sharded_twins(make=lambda: Sharing(block=Noting), mp_policy=policy)
        notes, one = model(torch.ones(2, WIDTH))
        assert notes["sum"] == 6 * WIDTH and notes["unseen"] == {}
        assert notes["seen"][0] is one and notes["seen"][1:] == [torch.float32] * 3

    ranks(2, body)


def test_threads_take_turns_with_a_model(ranks):
    def body():
        wires.use_sizes((128, 0, 0))
        (model, plain), results = sharded_twins(), {}
        inputs = [batch(index) for index in range(4)]

        @torch.no_grad()
        def serve(index):
            results[index] = [model(inputs[index]) for _ in range(5)]

        threads = [threading.Thread(target=serve, args=(index,)) for index in range(4)]
        for action in threading.Thread.start, threading.Thread.join:
            list(map(action, threads))
        for index, x in enumerate(inputs):
            assert all(torch.allclose(each, plain(x)) for each in results[index])

    ranks(2, body, group_timeout=ranks.short_timeout)
