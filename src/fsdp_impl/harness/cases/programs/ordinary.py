"""What every engine is expected to do: the control for all other groups."""

import contextlib
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, fit, module, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun


@case()
def plain_training(run: CaseRun) -> None:
    train(run, shard(run, net()))


@case()
def weights_kept_after_forward(run: CaseRun) -> None:
    model = shard(run, net(), reshard_after_forward=False)
    train(run, model, optimizer=kit.adamw(model))


@case()
def nested_and_list_units(run: CaseRun) -> None:
    model = net(lambda self, x: kit.chain(self, self.outer(x)), outer=net())
    train(run, run.shard(model, model.outer.a, model.outer, [model.a, model.b]))


@case()
def root_without_a_unit_of_its_own(run: CaseRun) -> None:
    model = module(lambda self, x: self.b(self.a(x)), a=kit.block(), b=kit.block())
    run.shard(model.a)
    run.shard(model.b)
    train(run, model)


@case()
def frozen_parameters(run: CaseRun) -> None:
    model = net()
    model.b.requires_grad_(False)
    model.a[0].weight.requires_grad_(False)
    train(run, shard(run, model))


@kit.case_on_net()
def accumulation_with_and_without_sync(run: CaseRun, model: Any) -> None:
    def backward(step: int) -> None:
        for index, synced in enumerate([False, True, False, False, True]):
            with contextlib.nullcontext() if synced else run.adapter.no_sync(model):
                run.loss(fit(model), 5 * step + index).backward()

    train(run, model, backward=backward)


@case()
def unit_called_twice(run: CaseRun) -> None:
    train(run, shard(run, net(lambda self, x: kit.routed(self, x, "abab"))))


@kit.case_on_net()
def root_called_twice_for_one_loss(run: CaseRun, model: Any) -> None:
    train(run, model, lambda rank, step: error(model(data(rank, step)) * model(data(rank, 9))))


@case()
def checkpointed_units(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        x = checkpoint(self.a, self.head(x), use_reentrant=False)
        return checkpoint(self.b, x, use_reentrant=True)

    train(run, shard(run, net(forward)))


@case()
def checkpointing_inside_units(run: CaseRun) -> None:
    def unit(reentrant: bool) -> Any:
        return module(lambda self, x: checkpoint(self.f, x, use_reentrant=reentrant), f=kit.block())

    train(run, shard(run, net(a=unit(False), b=unit(True))))


@kit.case_on_net()
def clipping_by_norm(run: CaseRun, model: Any) -> None:
    train(run, model, before_step=lambda step: kit.clip(run, model, step))


@case()
def recurrent_and_attention_layers(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        x = self.a(x)[0]
        return self.head(self.b(x, x, x)[0])

    model = net(forward, a=nn.LSTM(kit.WIDTH, kit.WIDTH), b=nn.MultiheadAttention(kit.WIDTH, 1))
    train(run, shard(run, model))


@kit.case_on_net()
def registered_forward_method(run: CaseRun, model: Any) -> None:
    model.encode = MethodType(lambda self, x: self.head(self.a(x)), model)
    run.adapter.register_method(model, "encode")
    train(run, model, lambda rank, step: error(model.encode(data(rank, step))))


@case()
def two_models_in_one_graph(run: CaseRun) -> None:
    first, second = shard(run, net()), shard(run, net())
    train(run, nn.Sequential(first, second))


@case()
def loss_in_chunks_with_a_backward_each(run: CaseRun) -> None:
    model = net(lambda self, x: self.b(self.a(x)))
    run.shard(model, model.a, [model.b, model.head])

    def backward(step: int) -> None:
        for rank in run.ranks:
            hidden = model(data(rank, step))
            cut = hidden.detach().requires_grad_()
            for chunk in cut.split(1):
                (error(model.head(chunk)) / len(run.ranks)).backward()
            hidden.backward(cut.grad)

    train(run, model, backward=backward)


@case()
def dropout_under_checkpointing(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.head(checkpoint(self.b, self.a(x), use_reentrant=False))

    model = shard(run, net(forward, b=kit.block().insert(1, nn.Dropout())))

    def loss(rank: int, step: int) -> Tensor:
        torch.manual_seed(10 * step + rank)
        return fit(model)(rank, step)

    train(run, model, loss)


@kit.case_on_net()
def gradients_edited_and_applied_by_hand(run: CaseRun, model: Any) -> None:
    for step in range(kit.STEPS):
        run.loss(fit(model), step).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=False)
        model.b[0].bias.grad = None
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.data.sub_(parameter.grad, alpha=0.1)
                parameter.grad = parameter.grad / 2
    run.record_weights(model)


@case()
def pruned_layer_rebuilds_its_weight_in_a_hook(run: CaseRun) -> None:
    pruned = prune.l1_unstructured(kit.linear(), "weight", amount=0.4)
    train(run, shard(run, net(a=pruned)))
