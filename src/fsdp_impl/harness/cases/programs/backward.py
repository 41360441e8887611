"""Gradients that do not flow once, straight back from a unit's plain output."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, fit, module, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun
from fsdp_impl.harness.tensors import whole

NOT_THROUGH_AUTOGRAD = "writes .grad itself; autograd never reaches the sharded parameters"


@case()
def reentrant_checkpoint_with_two_forwards(run: CaseRun) -> None:
    def unit() -> Any:
        return module(
            lambda self, x: checkpoint(lambda x: x * self.w, x, use_reentrant=True), w=kit.ones()
        )

    model = shard(run, net(lambda self, x: self.b(self.a(x)), a=unit(), b=unit()))
    first, second = kit.full(1).requires_grad_(), kit.full(10).requires_grad_()
    run.loss(lambda rank: model(first).sum() + model(second).sum()).backward()
    run.record_gradients(model)


@case()
def reentrant_checkpoint_around_units_with_two_forwards(run: CaseRun) -> None:
    model = kit.scales(run, kit.recomputed(True, "a", "b"))
    run.loss(lambda rank: model(kit.full(1)).sum() + model(kit.full(10)).sum()).backward()
    run.record_gradients(model)


@case()
def reentrant_checkpoints_share_a_unit(run: CaseRun) -> None:
    train(run, shard(run, net(kit.recomputed(True, "ab", "a", "ba"))))


@case()
def checkpoints_share_a_unit(run: CaseRun) -> None:
    train(run, shard(run, net(kit.recomputed(False, "ab", "a", "ba"))))


@case()
def nested_checkpoints_of_both_kinds(run: CaseRun) -> None:
    model = net(
        lambda self, x: kit.recomputed(False, "a")(self, kit.recomputed(True, "b")(self, x)),
        a=net(kit.recomputed(True, "ab")),
        b=net(kit.recomputed(False, "ab")),
    )
    train(run, run.shard(model, model.a.a, model.a, model.b.b, model.b))


def _checkpoint_the_root(run: CaseRun, reentrant: bool) -> None:
    model = shard(run, net())

    def loss(rank: int, step: int) -> Tensor:
        return error(checkpoint(model, data(rank, step).requires_grad_(), use_reentrant=reentrant))

    train(run, model, loss)


@case()
def checkpoint_around_the_root(run: CaseRun) -> None:
    _checkpoint_the_root(run, reentrant=False)


@case()
def reentrant_checkpoint_around_the_root(run: CaseRun) -> None:
    _checkpoint_the_root(run, reentrant=True)


@kit.case_on_net()
def backwards_in_the_order_of_their_forwards(run: CaseRun, model: Any) -> None:
    def backward(step: int) -> None:
        for loss in [run.loss(fit(model), 3 * step + index) for index in range(3)]:
            loss.backward()

    train(run, model, backward=backward)


@kit.case_on_net()
def two_backwards_through_a_retained_graph(run: CaseRun, model: Any) -> None:
    def backward(step: int) -> None:
        outputs = {rank: model(data(rank, step)) for rank in run.ranks}
        run.loss(lambda rank: error(outputs[rank])).backward(retain_graph=True)
        run.loss(lambda rank: outputs[rank].sin().sum()).backward()

    train(run, model, backward=backward)


@case()
def unit_returns_a_distribution(run: CaseRun) -> None:
    policy = module(lambda self, x: torch.distributions.Normal(self.f(x), 1.0), f=kit.block())
    model = net(lambda self, x: self.head(self.b(self.a(x).log_prob(x))), a=policy)
    train(run, shard(run, model))


@case()
def root_returns_a_plain_object(run: CaseRun) -> None:
    model = shard(run, net(lambda self, x: SimpleNamespace(logits=kit.chain(self, x))))
    train(run, model, lambda rank, step: error(model(data(rank, step)).logits))


@case()
def tensors_go_in_and_out_through_a_cache_object(run: CaseRun) -> None:
    def unit() -> Any:
        return module(lambda self, cache: cache.h.append(self.f(cache.h[-1])), f=kit.block())

    def forward(self: Any, x: Tensor) -> Tensor:
        cache = SimpleNamespace(h=[self.head(x)])
        self.a(cache)
        self.b(cache)
        return cache.h[-1]

    train(run, shard(run, net(forward, a=unit(), b=unit())))


@case()
def unit_returns_a_view_of_its_weight(run: CaseRun) -> None:
    positions = module(lambda self, rows: self.table[:rows], table=kit.weight(7, kit.WIDTH))
    model = net(lambda self, x: self.head(self.b(x * self.a(len(x)))), a=positions)
    train(run, shard(run, model))


@case(fsdp2_limit="warns against changing a unit's output in place if it is a view")
def output_view_changed_in_place(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        h = self.a(x)
        y = self.b(h)
        y += h
        return self.head(y)

    viewing = module(lambda self, x: self.f(x).view(-1, kit.WIDTH), f=kit.block())
    train(run, shard(run, net(forward, b=viewing)))


@case()
def unit_changes_its_input_in_place(run: CaseRun) -> None:
    train(run, shard(run, net(b=nn.Sequential(nn.ReLU(inplace=True), kit.linear()))))


@case()
def auxiliary_loss_left_on_an_attribute(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        y = self.f(x)
        self.auxiliary = error(self.gate(y))
        return y

    model = shard(run, net(b=module(forward, f=kit.block(), gate=kit.linear())))
    train(run, model, lambda rank, step: fit(model)(rank, step) + model.b.auxiliary)


@kit.case_on_net()
def loss_on_a_feature_taken_by_a_hook(run: CaseRun, model: Any) -> None:
    features: list[Tensor] = []
    model.b[1].register_forward_hook(lambda module, inputs, output: features.append(output))

    def loss(rank: int, step: int) -> Tensor:
        model(data(rank, step))
        return error(features.pop())

    train(run, model, loss)


@kit.case_on_net()
def weight_penalty_outside_forward(run: CaseRun, model: Any) -> None:
    parameters = list(model.parameters())

    def loss(rank: int, step: int) -> Tensor:
        penalty = sum(whole(p.square().sum()) for p in parameters)
        return fit(model)(rank, step) + penalty / 10

    train(run, model, loss)


@kit.case_on_net(fsdp2_limit=NOT_THROUGH_AUTOGRAD)
def hook_on_a_parameter(run: CaseRun, model: Any) -> None:
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    train(run, model)


@case(fsdp2_limit=NOT_THROUGH_AUTOGRAD)
def hook_on_a_parameter_from_before_sharding(run: CaseRun) -> None:
    model = net()
    model.a[0].weight.register_hook(lambda gradient: gradient * 3)
    train(run, shard(run, model))


@kit.case_on_net()
def optimizer_steps_inside_backward(run: CaseRun, model: Any) -> None:
    optimizers = {p: torch.optim.SGD([p], lr=0.05) for p in model.parameters()}

    def apply(parameter: Any) -> None:
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(apply)
    train(run, model)


@kit.case_on_net(fsdp2_limit=NOT_THROUGH_AUTOGRAD)
def autograd_grad_of_parameters(run: CaseRun, model: Any) -> None:
    parameters = dict(model.named_parameters())
    for step, names in enumerate([list(parameters), ["b.0.weight"], ["a.2.bias", "head.bias"]]):
        wanted = [parameters[name] for name in names]
        found = torch.autograd.grad(run.loss(fit(model), step), wanted, allow_unused=True)
        for name, gradient in zip(names, found, strict=True):
            run.record(f"autograd.grad of {name} in call {step}", gradient)
    run.record_gradients(model)


@kit.case_on_net(fsdp2_limit=NOT_THROUGH_AUTOGRAD)
def backward_into_some_parameters(run: CaseRun, model: Any) -> None:
    wanted = list(model.b[0].parameters())
    train(run, model, backward=lambda step: run.loss(fit(model), step).backward(inputs=wanted))


@kit.case_on_net()
def adversarial_input_from_autograd_grad(run: CaseRun, model: Any) -> None:
    def loss(rank: int, step: int) -> Tensor:
        x = data(rank, step).requires_grad_()
        (slope,) = torch.autograd.grad(error(model(x)), x)
        return error(model(x.detach() + slope))

    train(run, model, loss)


@kit.case_on_net()
def gradient_penalty(run: CaseRun, model: Any) -> None:
    def loss(rank: int, step: int) -> Tensor:
        x = data(rank, step).requires_grad_()
        score = error(model(x))
        return score + error(torch.autograd.grad(score, x, create_graph=True)[0])

    train(run, model, loss)


@case()
def forward_differentiates_its_own_energy(run: CaseRun) -> None:
    def forces(self: Any, x: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        return -torch.autograd.grad(kit.chain(self, x).sum(), x, create_graph=True)[0]

    model = net(
        forces,
        head=nn.Linear(kit.WIDTH, 1, bias=False),
        b=kit.block()[:2].append(nn.Linear(7, kit.WIDTH, bias=False)),
    )
    train(run, shard(run, model))


@kit.case_on_net()
def jacobian_by_torch_func(run: CaseRun, model: Any) -> None:
    kit.evaluate(run, torch.func.jacrev(model), "as a Jacobian", torch.enable_grad)
    train(run, model)


@kit.case_on_net()
def activations_saved_on_the_cpu(run: CaseRun, model: Any) -> None:
    def loss(rank: int, step: int) -> Tensor:
        with torch.autograd.graph.save_on_cpu():
            return fit(model)(rank, step)

    train(run, model, loss)


class _KeepsWeight(torch.autograd.Function):
    """A product that keeps its weight on `ctx`, where saved-tensor hooks do not see it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.x, ctx.w = x, w
        return x @ w

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0] @ ctx.w.T, ctx.x.T @ gradients[0]


@case()
def custom_function_keeps_the_weight_itself(run: CaseRun) -> None:
    unit = module(lambda self, x: _KeepsWeight.apply(x, self.w), w=kit.weight(kit.WIDTH, kit.WIDTH))
    train(run, shard(run, net(b=unit)))


@case()
def overwritten_activation_is_noticed(run: CaseRun) -> None:
    spoiled = module(lambda self, x: self.f(x).exp().mul_(2), f=kit.block())
    loss = run.loss(fit(shard(run, net(b=spoiled))), 0)
    try:
        loss.backward()
    except RuntimeError as raised:
        run.record("autograd's in-place error", "modified by an in" in str(raised))
