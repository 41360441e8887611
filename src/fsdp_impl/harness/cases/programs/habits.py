"""Layers that treat a weight as the lasting parameter that it is in one process."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, module, net, shard, train
from fsdp_impl.harness.cases.programs.paths import SAME_ORDER
from fsdp_impl.harness.cases.run import CaseRun


def _train(run: CaseRun, model: Any) -> None:
    """One process takes the global batch in one forward, so that a habit acts as often."""

    def backward(step: int) -> None:
        x = torch.cat([data(rank, step) for rank in run.ranks])
        (error(model(x)) / len(run.ranks)).backward()

    train(run, model, backward=backward)


def _train_layers(run: CaseRun, forward: Callable[[Any, Tensor], Tensor]) -> None:
    """Train two units with this forward, each with the matrices `w` and `v`, and `notes`."""

    def layer() -> Any:
        w, v = (kit.weight(kit.WIDTH, kit.WIDTH) for _ in range(2))
        return module(lambda self, x: forward(self, x).tanh(), w=w, v=v, notes={})

    _train(run, shard(run, net(lambda self, x: self.b(self.a(self.head(x))), a=layer(), b=layer())))


class _Recompute(Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], x: Tensor, *params: Tensor) -> Tensor:
        ctx.function, ctx.x, ctx.params = function, x.detach(), params
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with torch.enable_grad():
            y = ctx.function(x := ctx.x.requires_grad_())
        return None, *torch.autograd.grad(y, [x, *ctx.params], gradient, allow_unused=True)


class _Product(Function):
    """`x @ weight`. `deliver` says what becomes of the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, deliver: Callable[..., Any]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.deliver = deliver
        return x @ weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, ctx.deliver(weight, x.T @ gradient), None


@case()
def hand_written_checkpoint_takes_the_parameters(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return _Recompute.apply(lambda x: x @ self.w @ self.v, x, *self.parameters())

    _train_layers(run, forward)


@case()
def function_returns_gradients_in_a_shared_buffer(run: CaseRun) -> None:
    buffer = torch.empty(kit.WIDTH, kit.WIDTH)

    def forward(self: Any, x: Tensor) -> Tensor:
        for weight in (self.w, self.v):
            x = _Product.apply(x, weight, lambda _, gradient: buffer.copy_(gradient))
        return x

    _train_layers(run, forward)


@case()
def function_adds_to_grad_itself(run: CaseRun) -> None:
    def deliver(weight: Tensor, gradient: Tensor) -> None:
        weight.grad = gradient if weight.grad is None else weight.grad + gradient

    _train_layers(run, lambda self, x: _Product.apply(x, self.w, deliver) @ self.v)


@case()
def first_forward_hooks_a_weight(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        if not self.notes:
            self.notes["handle"] = self.w.register_hook(torch.tril)
        return x @ self.w @ self.v

    _train_layers(run, forward)


@case()
def forward_asks_whether_a_weight_is_a_parameter(run: CaseRun) -> None:
    _train_layers(run, lambda self, x: x @ (self.w if isinstance(self.w, nn.Parameter) else self.v))


@case()
def layer_caches_until_the_version_moves(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return x @ self.v @ self.notes.setdefault(self.w._version, self.w.detach().cos()) @ self.w

    _train_layers(run, forward)


@case()
def layer_keeps_a_reference_to_its_weight(run: CaseRun) -> None:
    _train_layers(run, lambda self, x: x @ self.notes.setdefault("w", self.w) @ self.v)


@case()
def forward_freezes_a_weight_for_one_use(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        x = x @ self.w.requires_grad_(False).clone()
        return x @ self.w.requires_grad_(True) @ self.v

    _train_layers(run, forward)


@case()
def caller_swaps_a_weight_of_a_unit(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        swapped = {"weight": self.head.weight.T}
        return self.a(torch.func.functional_call(self.a, swapped, self.b(self.head(x))))

    _train(run, shard(run, net(forward, a=kit.linear())))


@case()
def teacher_follows_its_student_in_the_forward(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        with torch.no_grad():
            for teacher, student in zip(self.b.parameters(), self.a.parameters(), strict=True):
                teacher.lerp_(student, 0.1)
        return self.head(self.a(x) - self.b(x))

    _train(run, shard(run, net(forward, b=kit.block().requires_grad_(False))))


@case()
def units_share_a_dict_under_an_input_cast(run: CaseRun) -> None:
    def count(self: Any, x: Tensor, notes: dict[str, Tensor]) -> Tensor:
        notes["calls"] = notes["calls"] + 1
        return x * self.w

    def forward(self: Any, x: Tensor) -> Tensor:
        notes = {"calls": torch.zeros((), dtype=torch.float32)}
        return self.head(self.b(self.a(x, notes), notes)) * notes["calls"]

    model = net(forward, a=module(count, w=kit.ones()), b=module(count, w=kit.ones()))
    _train(run, shard(run, model, mp_policy=MixedPrecisionPolicy(torch.float64)))


@case(fsdp2_limit=SAME_ORDER)
def gradient_penalty_where_a_rank_skips_a_checkpoint(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor, skips: bool) -> Tensor:
        return self.head(x if skips else checkpoint(self.a, x, use_reentrant=False)).tanh()

    model = shard(run, module(forward, a=kit.block(), head=kit.linear()))

    def loss(rank: int, step: int) -> Tensor:
        y = model(x := data(rank, step).requires_grad_(), rank == 1)
        return error(y) + error(torch.autograd.grad(y.sum(), x, create_graph=True)[0])

    train(run, model, loss)
