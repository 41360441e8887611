"""Optimizers that are not element-wise, programs that reach into their state, and masters."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import fit, net, train
from fsdp_impl.harness.cases.run import CaseRun

NO_MASTERS = "it keeps no master weights"


class _Normalised(torch.optim.Optimizer):
    """Scales each tensor's momentum by its norm, and all by `factor(gradients, step)`."""

    def __init__(self, model: Any, factor: Callable[[list[Any], int], Any] | None = None) -> None:
        super().__init__(model.parameters(), {"lr": 0.05})
        self.factor = factor

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        group["step"] = group.get("step", 0) + 1
        params = [param for param in group["params"] if param.grad is not None]
        rate = group["lr"] / group["step"]
        if factor := getattr(self, "factor", None):  # a copy of an optimizer has no attributes
            rate = rate * factor([param.grad for param in params], group["step"])
        for param in params:
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
            param.sub_(momentum.lerp_(param.grad, 0.5) * rate / (momentum.norm() + 1))


def _with_owners(run: CaseRun, model: Any) -> Any:
    return run.adapter.shard_optimizer(_Normalised(model), per_tensor=True)


@kit.case_on_net()
def optimizer_clips_globally_after_a_warm_up(run: CaseRun, model: Any) -> None:
    def factor(gradients: list[Tensor], step: int) -> Any:
        return 1 if step <= 3 else 1 / sum(each.square().sum() for each in gradients) ** 0.5

    optimizer = run.adapter.shard_optimizer(_Normalised(model, factor))
    train(run, model, optimizer=optimizer, steps=range(5))


@kit.case_on_net()
def optimizer_skips_a_step_with_a_spike(run: CaseRun, model: Any) -> None:
    def factor(gradients: list[Tensor], step: int) -> Any:
        return torch.stack([each.abs().max() for each in gradients]).max() < 1e6

    def spike(step: int) -> None:
        model.head.weight.grad.mul_(1e9 if step == 1 else 1)

    optimizer = run.adapter.shard_optimizer(_Normalised(model, factor))
    train(run, model, optimizer=optimizer, before_step=spike)


@kit.case_on_net()
def scheduler_reads_the_state_of_owners(run: CaseRun, model: Any) -> None:
    optimizer = _with_owners(run, model)

    def schedule(step: int) -> None:
        size = sum(optimizer.state[param]["momentum"].norm() for param in model.parameters())
        optimizer.param_groups[0]["lr"] = 0.1 / float(size + 1)

    train(run, model, optimizer=optimizer, after_step=schedule)


class _ShortOfMemory(_Normalised):
    is_full = False

    def step(self, closure: Any = None) -> Any:
        if self.is_full:
            raise torch.OutOfMemoryError("no room for the update")
        super().step()


@kit.case_on_net(refused="rank 1: OutOfMemoryError")
def an_owner_runs_out_of_memory(run: CaseRun, model: Any) -> None:
    optimizer = run.adapter.shard_optimizer(_ShortOfMemory(model), per_tensor=True)
    train(run, model, optimizer=optimizer, steps=range(1))
    optimizer.is_full = run.rank == 1
    train(run, model, optimizer=optimizer, steps=range(1, 3))


@kit.case_on_net(fsdp2_limit="its modules cannot be deep-copied")
def copy_of_a_model_and_its_owners(run: CaseRun, model: Any) -> None:
    train(run, model, optimizer=(optimizer := _with_owners(run, model)), steps=range(2))
    model, optimizer = copy.deepcopy((model, optimizer))
    train(run, model, optimizer=optimizer, steps=range(2, 4))


@kit.case_on_net()
def torchs_state_dict_of_owners(run: CaseRun, model: Any) -> None:
    first, second = _with_owners(run, model), _with_owners(run, model)
    train(run, model, optimizer=first, steps=range(2))
    state = copy.deepcopy(helpers.get_optimizer_state_dict(model, first))
    train(run, model, optimizer=second, steps=range(2, 3))
    helpers.set_optimizer_state_dict(model, second, state)
    train(run, model, optimizer=second, steps=range(3, 4))


@kit.case_on_net()
def roll_back_to_before_the_optimizer_began_to_count(run: CaseRun, model: Any) -> None:
    optimizer = _Normalised(model)
    run.adapter.save(run.folder / "checkpoint", model, optimizer)
    train(run, model, optimizer=optimizer, steps=range(2))
    run.adapter.load(run.folder / "checkpoint", model, optimizer)
    train(run, model, optimizer=optimizer, steps=range(2, 4))


@kit.case_on_net()
def rows_of_the_optimizers_state_are_reset(run: CaseRun, model: Any) -> None:
    optimizer = kit.adamw(model)

    def reset(step: int) -> None:
        optimizer.state[model.head.weight]["exp_avg"][1:].zero_()

    train(run, model, optimizer=optimizer, after_step=reset)


def _with_masters(run: CaseRun, model: Any) -> Any:
    """A float32 model with float64 masters, so that a weight which lacks one is rounded."""
    options: Any = {"master_dtype": torch.float64, "mp_policy": MixedPrecisionPolicy(torch.float64)}
    run.adapter.auto_shard(model.float(), mesh=run.mesh, policy=nn.Sequential, **options)
    return model


@case(fsdp2_limit=NO_MASTERS)
def unit_unfrozen_under_master_weights(run: CaseRun) -> None:
    model = _with_masters(run, net(a=kit.block().requires_grad_(False)))
    if run.mesh is None:
        model.double()
    optimizer = kit.sgd(model)
    for step in range(kit.STEPS):
        run.loss(fit(model), step).backward()
        optimizer.step()
        model.a.requires_grad_()
    run.record_weights(model)


@case(fsdp2_limit=NO_MASTERS)
def weights_assigned_under_master_weights(run: CaseRun) -> None:
    model = _with_masters(run, net())
    model.load_state_dict({k: v.float() for k, v in model.state_dict().items()}, assign=True)
    train(run, model.double() if run.mesh is None else model)
