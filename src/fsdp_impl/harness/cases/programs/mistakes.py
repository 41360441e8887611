"""Programs with a slip in them, which must work anyway or be told."""

import contextlib
from typing import Any

import torch
from torch import nn

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import fit, module, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun

SAME_MODEL = "all ranks must build the same model with the same weights"
SHARD_FIRST = "the model must be complete, then sharded, then given to the optimizer"


@case(fsdp2_limit=SAME_MODEL)
def each_rank_has_its_own_seed(run: CaseRun) -> None:
    torch.manual_seed(run.rank)
    train(run, shard(run, net()))


@case(fsdp2_limit=SAME_MODEL)
def each_rank_draws_its_own_buffer(run: CaseRun) -> None:
    model = net(lambda self, x: kit.chain(self, x @ self.projection))
    torch.manual_seed(run.rank)
    model.register_buffer("projection", torch.randn(kit.WIDTH, kit.WIDTH), persistent=False)
    train(run, shard(run, model))


@case(refused="w is float64[4, 6]", fsdp2_limit=SAME_MODEL)
def ranks_build_different_shapes(run: CaseRun) -> None:
    shape = (4, 6) if run.rank else (6, 4)
    unit = module(lambda self, x: x * self.w.flatten()[: kit.WIDTH], w=kit.weight(*shape))
    train(run, shard(run, net(a=unit)))


@case(refused="a was sharded by call", fsdp2_limit=SAME_MODEL)
def ranks_shard_in_different_orders(run: CaseRun) -> None:
    model = net()
    units = [model.b, model.a] if run.rank else [model.a, model.b]
    train(run, run.shard(model, *units))


@case(refused="SGD.step was given 0.weight as it was before sharding", fsdp2_limit=SHARD_FIRST)
def optimizer_built_before_sharding(run: CaseRun) -> None:
    model = net()
    optimizer = kit.sgd(model)
    train(run, shard(run, model), optimizer=optimizer)


def _add_adapter(model: Any) -> None:
    model.a[0] = module(
        lambda self, x: self.base(x) + self.up(self.down(x)),
        base=model.a[0],
        down=nn.Linear(kit.WIDTH, 2),
        up=nn.Linear(2, 7),
    )


@kit.case_on_net(refused="a.0.down.weight and 3 more joined the model", fsdp2_limit=SHARD_FIRST)
def adapter_added_after_sharding(run: CaseRun, model: Any) -> None:
    _add_adapter(model)
    train(run, model)


@kit.case_on_net(refused="a.0.down.weight and 3 more joined the model", fsdp2_limit=SHARD_FIRST)
def adapter_added_after_the_first_step(run: CaseRun, model: Any) -> None:
    train(run, model, steps=range(1))
    _add_adapter(model)
    train(run, model, steps=range(1, kit.STEPS))


@kit.case_on_net(refused="head.weight and 1 more joined the model", fsdp2_limit=SHARD_FIRST)
def head_replaced_after_sharding(run: CaseRun, model: Any) -> None:
    model.head = nn.Linear(kit.WIDTH, 3)
    train(run, model)


@kit.case_on_net(refused="a.0.weight joined the model", fsdp2_limit=SHARD_FIRST)
def parameter_replaced_after_sharding(run: CaseRun, model: Any) -> None:
    model.a[0].weight = kit.weight(7, kit.WIDTH)
    train(run, model)


@case(fsdp2_limit="units must be made from the inside out")
def root_sharded_before_its_children(run: CaseRun) -> None:
    model = net()
    for unit in (model, model.a, model.b):
        run.shard(unit)
    train(run, model)


def _unsynced_gradients(run: CaseRun) -> Any:
    model = shard(run, net())
    with run.adapter.no_sync(model):
        run.loss(fit(model), 0).backward()
    return model


@case()
def optimizer_steps_while_sync_is_off(run: CaseRun) -> None:
    model = _unsynced_gradients(run)
    kit.sgd(model).step()
    run.record_weights(model)


@case()
def clipping_while_sync_is_off(run: CaseRun) -> None:
    run.record("norm", run.adapter.clip(_unsynced_gradients(run).parameters(), 0.1))


@kit.case_on_net()
def optimizer_steps_before_a_deferred_all_reduce(run: CaseRun, model: Any) -> None:
    run.adapter.set_all_reduce(model, False)
    run.loss(fit(model), 0).backward()
    kit.sgd(model).step()
    run.record_weights(model)


@kit.case_on_net()
def weights_change_between_forward_and_backward(run: CaseRun, model: Any) -> None:
    """One process raises. An engine may too, or give the gradient at the forward's weights."""
    optimizer = kit.sgd(model)
    run.loss(fit(model), 0).backward()
    gradient = model.a[0].weight.grad.clone()
    loss = run.loss(fit(model), 0)
    optimizer.step()
    optimizer.zero_grad()
    with contextlib.suppress(RuntimeError):
        loss.backward()
        gradient = model.a[0].weight.grad
    run.record("gradient of a.0.weight", gradient)


@kit.case_on_net(fsdp2_limit=SHARD_FIRST)
def unit_swapped_for_a_new_one_after_the_first_step(run: CaseRun, model: Any) -> None:
    train(run, model, steps=range(1))
    model.b = run.shard(kit.block())
    train(run, model, steps=range(1, kit.STEPS))
