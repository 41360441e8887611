"""Steps that follow something which could leave state behind."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.cases.catalogue import BFLOAT16, case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, fit, module, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun

ROOT_STAYS_WHOLE = "the root keeps its whole weights after a forward, until it is resharded"


class Planted(Exception):
    """Stands for an error that all ranks meet and catch, such as running out of memory."""


def _backward_on(run: CaseRun, model: Any, value: float, *args: Any) -> None:
    """Backward through the sum of the output, with every rank given `value`."""
    run.loss(lambda rank: model(kit.full(value), *args).sum()).backward()


def _raise(*args: Any) -> None:
    raise Planted


def _raise_in_backward(module: Any, inputs: Any, output: Tensor) -> None:
    output.register_hook(_raise)


def _fail_once(
    run: CaseRun, model: Any, where: Any, hook: Callable[..., None], action: Callable[[], Any]
) -> None:
    """Run `action` with a forward hook on `where` that makes it fail, and clean up as users do."""
    with where.register_forward_hook(hook):
        try:
            action()
        except Planted:
            run.adapter.recover(model)
        else:
            raise AssertionError("the planted exception was swallowed")
    model.zero_grad()


def _train_through_failures(
    run: CaseRun, model: Any, where: Any, hook: Callable[..., None]
) -> None:
    def backward(step: int) -> None:
        if step != 1:
            _fail_once(run, model, where, hook, lambda: run.loss(fit(model), 50).backward())
        run.loss(fit(model), step).backward()

    train(run, model, backward=backward)


@case()
def step_after_backward_raised(run: CaseRun) -> None:
    model = kit.scales(run)
    _fail_once(run, model, model.a, _raise_in_backward, lambda: _backward_on(run, model, 100))
    _backward_on(run, model, 1)
    run.record_gradients(model)


@kit.case_on_net()
def backward_raises_in_the_middle_of_a_unit(run: CaseRun, model: Any) -> None:
    _train_through_failures(run, model, model.b[1], _raise_in_backward)


@kit.case_on_net()
def forward_raises_in_the_middle_of_a_unit(run: CaseRun, model: Any) -> None:
    _train_through_failures(run, model, model.a[1], _raise)


@case()
def recomputation_raises(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.b(checkpoint(self.a, self.head(x), use_reentrant=True))

    model = shard(run, net(forward))
    _train_through_failures(
        run, model, model.a[1], lambda *_: _raise() if torch.is_grad_enabled() else None
    )


@case()
def backward_raises_during_accumulation(run: CaseRun) -> None:
    model = kit.scales(run)
    with run.adapter.no_sync(model):
        _backward_on(run, model, 10)
    _fail_once(run, model, model.a, _raise_in_backward, lambda: _backward_on(run, model, 100))
    _backward_on(run, model, 1)
    run.record_gradients(model)


def _discard_unsynced(run: CaseRun, set_to_none: bool) -> None:
    model = kit.scales(run)
    optimizer = kit.sgd(model)
    for step in range(2):
        with run.adapter.no_sync(model):
            _backward_on(run, model, 100)
        optimizer.zero_grad(set_to_none)
        _backward_on(run, model, 1)
        run.record_gradients(model, f"in step {step}")


@case()
def zero_grad_discards_unsynced_gradients(run: CaseRun) -> None:
    _discard_unsynced(run, set_to_none=True)


@case()
def zero_grad_in_place_discards_unsynced_gradients(run: CaseRun) -> None:
    _discard_unsynced(run, set_to_none=False)


def _skip_in_last_microbatch(run: CaseRun, switch: Callable[[Any, bool], None]) -> None:
    model = kit.scales(run, kit.routed)
    switch(model, False)
    _backward_on(run, model, 100, "ab")
    switch(model, True)
    _backward_on(run, model, 1, "a")
    run.record_gradients(model, "in step 0")
    model.zero_grad()
    _backward_on(run, model, 1, "ab")
    run.record_gradients(model, "in step 1")


@case()
def unit_skipped_after_a_deferred_all_reduce(run: CaseRun) -> None:
    _skip_in_last_microbatch(run, run.adapter.set_all_reduce)


@case()
def unit_skipped_after_an_unsynced_backward(run: CaseRun) -> None:
    _skip_in_last_microbatch(run, run.adapter.set_sync)


@kit.case_on_net()
def no_sync_around_backward_alone(run: CaseRun, model: Any) -> None:
    def backward(step: int) -> None:
        first, second = run.loss(fit(model), step), run.loss(fit(model), step + 10)
        with run.adapter.no_sync(model):
            first.backward()
        second.backward()

    train(run, model, backward=backward)


@kit.case_on_net(fsdp2_limit=ROOT_STAYS_WHOLE)
def evaluation_before_building_the_optimizer(run: CaseRun, model: Any) -> None:
    kit.evaluate(run, model, "at step 0")
    train(run, model)


@kit.case_on_net()
def inference_mode_before_and_between_steps(run: CaseRun, model: Any) -> None:
    optimizer = kit.sgd(model)

    def evaluation(step: int) -> None:
        kit.evaluate(run, model, f"at step {step}", torch.inference_mode)

    evaluation(-1)
    train(run, model, optimizer=optimizer, after_step=evaluation)


@kit.case_on_net(fsdp2_limit=ROOT_STAYS_WHOLE)
def evaluation_before_clipping(run: CaseRun, model: Any) -> None:
    def evaluate_and_clip(step: int) -> None:
        kit.evaluate(run, model, f"at step {step}")
        kit.clip(run, model, step)

    train(run, model, before_step=evaluate_and_clip)


@kit.case_on_net(fsdp2_limit=ROOT_STAYS_WHOLE)
def evaluation_before_the_optimizer_steps(run: CaseRun, model: Any) -> None:
    optimizer = kit.sgd(model)
    for step in range(kit.STEPS):
        run.loss(fit(model), step).backward()
        kit.evaluate(run, model, f"at step {step}")
        optimizer.step()
        optimizer.zero_grad()
    run.record_weights(model)


@kit.case_on_net()
def evaluation_between_forward_and_backward(run: CaseRun, model: Any) -> None:
    def backward(step: int) -> None:
        loss = run.loss(fit(model), step)
        kit.evaluate(run, model, f"at step {step}")
        loss.backward()

    train(run, model, backward=backward)


@kit.case_on_net()
def forward_whose_backward_never_comes(run: CaseRun, model: Any) -> None:
    kept: list[Tensor] = []
    train(run, model, after_step=lambda step: kept.append(run.loss(fit(model), 50)))


@case()
def part_of_the_model_runs_without_gradients(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        with torch.no_grad():
            target = self.b(self.a(x))
        return self.head(self.a(x) - target)

    train(run, shard(run, net(forward)))


@kit.case_on_net(fsdp2_limit=ROOT_STAYS_WHOLE)
def weights_changed_through_data_after_evaluation(run: CaseRun, model: Any) -> None:
    parameters = list(model.parameters())

    def halve(step: int) -> None:
        kit.evaluate(run, model, f"at step {step}")
        for parameter in parameters:
            parameter.data.mul_(0.5)

    train(run, model, after_step=halve)


@case()
def generator_and_critic_take_turns(run: CaseRun) -> None:
    generator, critic = shard(run, net()), shard(run, net())
    both = nn.Sequential(generator, critic)
    optimizers = kit.sgd(generator), kit.sgd(critic)
    for step in range(kit.STEPS):
        fakes = {rank: generator(data(rank, step)) for rank in run.ranks}
        run.loss(lambda rank, x: error(critic(x[rank].detach())), fakes).backward()
        optimizers[1].step()
        critic.requires_grad_(False)
        run.loss(lambda rank, x: -error(critic(x[rank])), fakes).backward()
        critic.requires_grad_(True)
        optimizers[0].step()
        both.zero_grad()
    run.record_weights(both)


@case(tolerance=BFLOAT16)
def bf16_branch_first_runs_in_the_last_microbatch(run: CaseRun) -> None:
    unit = module(
        lambda self, x, late: x * self.w * (self.v if late else 1), w=kit.ones(), v=kit.ones()
    )
    model = module(lambda self, x, late: self.a(x, late), a=unit)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    shard(run, model, mp_policy=policy)
    with run.adapter.no_sync(model):
        _backward_on(run, model, 8, False)
    _backward_on(run, model, 1, True)
    run.record_gradients(model)


@case(tolerance=BFLOAT16)
def bf16_unit_unfrozen_after_the_first_step(run: CaseRun) -> None:
    model = module(kit.chain, a=kit.scale(), b=kit.scale().requires_grad_(False), head=kit.scale())
    shard(run, model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    _backward_on(run, model, 8)
    model.requires_grad_(True)
    _backward_on(run, model, 1)
    run.record_gradients(model)


@case()
def freezing_changes_from_step_to_step(run: CaseRun) -> None:
    model = net()
    model.a.requires_grad_(False)
    shard(run, model)

    def swap(step: int) -> None:
        model.a.requires_grad_(step % 2 == 0)
        model.b[0].requires_grad_(step % 2 == 1)

    train(run, model, after_step=swap)


@case()
def dtype_changed_after_sharding(run: CaseRun) -> None:
    train(run, shard(run, net().float()).double())


@kit.case_on_net()
def unit_frozen_for_the_forward_only(run: CaseRun, model: Any) -> None:
    def loss(rank: int, step: int) -> Tensor:
        whole = fit(model)(rank, step)
        model.b.requires_grad_(False)
        without_b = fit(model)(rank, step + 10)
        model.b.requires_grad_(True)
        return whole + without_b

    train(run, model, loss)
