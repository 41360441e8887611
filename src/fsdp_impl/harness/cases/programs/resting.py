"""Weights and gradients that a program reads and writes between passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness._torch.wrapped import Wrapped
from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, fit, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun

ONLY_DTENSORS = "a DTensor does not mix with a plain tensor"
ALL_RANKS = "all ranks must run the same operations on a DTensor"


@kit.case_on_net()
def write_to_rows_of_a_weight(run: CaseRun, model: Any) -> None:
    with torch.no_grad():
        model.a[0].weight[1].zero_()
        model.head.weight[-2:] = 0.5
    train(run, model)


@kit.case_on_net()
def zero_rows_of_a_gradient(run: CaseRun, model: Any) -> None:
    train(run, model, before_step=lambda _: model.a[0].weight.grad[:4].zero_())


@kit.case_on_net(fsdp2_limit=ONLY_DTENSORS)
def plain_tensors_are_copied_in_and_mask_a_gradient(run: CaseRun, model: Any) -> None:
    with torch.no_grad():
        model.head.weight.copy_(data(0, rows=kit.WIDTH))
    mask = data(1, rows=kit.WIDTH) > 0  # a device's autograd thread has no default device
    model.head.weight.register_hook(lambda grad: grad * mask)
    train(run, model)


@kit.case_on_net(refused="Run that line on every rank")
def first_rank_alone_logs_a_norm(run: CaseRun, model: Any) -> None:
    def log(step: int) -> None:
        if run.rank == 0:
            run.record(f"norm {step}", torch.tensor(model.head.weight.grad.norm().item()))

    train(run, model, before_step=log)


@kit.case_on_net()
def first_rank_alone_logs_the_norm_from_clipping(run: CaseRun, model: Any) -> None:
    def clip(step: int) -> None:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if run.rank == 0:
            run.record(f"norm {step}", torch.tensor(norm.item()))

    train(run, model, before_step=clip)


@kit.case_on_net()
def every_rank_clips_by_hand(run: CaseRun, model: Any) -> None:
    def clip(step: int) -> None:
        norm = sum(param.grad.norm().item() ** 2 for param in model.parameters()) ** 0.5
        for param in model.parameters():
            param.grad.mul_(0.1 / norm)

    train(run, model, before_step=clip)


@case()
def smallest_magnitude_where_a_shard_is_empty(run: CaseRun) -> None:
    model = shard(run, net(head=nn.Linear(kit.WIDTH, 1)))
    run.record("smallest magnitude", _whole(model.head.weight.detach().norm(-torch.inf)))


@kit.case_on_net()
def write_to_a_row_of_a_state_dict(run: CaseRun, model: Any) -> None:
    model.state_dict()["a.0.weight"][4].zero_()
    train(run, model)


@kit.case_on_net()
def number_and_random_draw_on_a_state_dict(run: CaseRun, model: Any) -> None:
    state = model.state_dict()
    run.record("norm", torch.tensor(state["head.weight"].norm().item()))
    torch.manual_seed(1)
    state["head.weight"].normal_()
    train(run, model)


@case(refused="before sharding")
def write_through_a_state_dict_from_before_sharding(run: CaseRun) -> None:
    state = (model := net()).state_dict()
    shard(run, model)
    state["head.weight"].zero_()
    train(run, model)


@kit.case_on_net()
def state_dict_loaded_while_unsharded(run: CaseRun, model: Any) -> None:
    state = net().state_dict()
    with run.adapter.unsharded(model):
        model.load_state_dict(state)
    train(run, model)


@kit.case_on_net()
def moving_average_copied_in_by_a_batched_call(run: CaseRun, model: Any) -> None:
    average = [param.detach().clone() for param in model.parameters()]
    train(run, model)
    params = [param.data for param in model.parameters()]
    torch._foreach_lerp_(average, params, 0.5)
    torch._foreach_copy_(params, average)
    kit.evaluate(run, model, "with the average")


@kit.case_on_net()
def gradient_assigned_in_another_placement(run: CaseRun, model: Any) -> None:
    optimizer = kit.sgd(model)
    for step in range(kit.STEPS):
        run.loss(fit(model), step).backward()
        gradient = data(0, step, kit.WIDTH)
        if run.mesh is not None:
            gradient = DTensor.from_local(gradient, run.mesh, [Replicate()] * run.mesh.ndim)
        model.head.weight.grad = gradient
        optimizer.step()
    run.record_weights(model)


@kit.case_on_net()
def penalty_scaled_by_a_ranks_own_count(run: CaseRun, model: Any) -> None:
    def loss(rank: int, step: int) -> Tensor:
        x = data(rank, step, 2 + rank)
        return error(model(x)) + model.a[0].weight.square().sum() * len(x)

    train(run, model, loss)


def _penalise_on_the_first_rank(run: CaseRun, *, reshard: bool) -> None:
    model = shard(run, net(), reshard_after_forward=reshard)

    def loss(rank: int, step: int) -> Tensor:
        fitted = fit(model)(rank, step)
        return fitted + _whole(model.a[0].weight.std()) if rank == 0 else fitted

    train(run, model, loss)


@case()
def first_rank_alone_penalises_a_weight_that_stays_whole(run: CaseRun) -> None:
    _penalise_on_the_first_rank(run, reshard=False)


@case(refused="Run that line on every rank", fsdp2_limit=ALL_RANKS)
def first_rank_alone_penalises_a_resharded_weight(run: CaseRun) -> None:
    _penalise_on_the_first_rank(run, reshard=True)


def _with_a_wrapped_head(run: CaseRun) -> Any:
    model = net(head=nn.Linear(kit.WIDTH, 12))  # even on two, three and four ranks
    if run.mesh is not None:
        model.head.weight = nn.Parameter(Wrapped(model.head.weight.detach()))
    return shard(run, model)


@case()
def number_from_a_weight_of_a_tensor_subclass(run: CaseRun) -> None:
    weight = _with_a_wrapped_head(run).head.weight
    run.record("norm", torch.tensor(weight.detach().norm().item()))


@case()
def write_to_rows_of_a_weight_of_a_tensor_subclass(run: CaseRun) -> None:
    model = _with_a_wrapped_head(run)
    model.head.weight.data[:7].zero_()
    kit.evaluate(run, model, "after the write")


@case()
def initialised_after_sharding(run: CaseRun) -> None:
    with torch.device("meta"):
        model = net(a=nn.Embedding(7, kit.WIDTH, padding_idx=1))
    shard(run, model).to_empty(device=torch.get_default_device())
    torch.manual_seed(1)
    for layer in (model.a, model.b[0], model.b[2], model.head):
        layer.reset_parameters()
    train(run, model, lambda rank, step: error(model(kit.tokens(rank, step))) / 10)


@case()
def tied_meta_model_loaded_with_assign(run: CaseRun) -> None:
    def tied() -> Any:
        model = net(tail=kit.linear(), forward=lambda self, x: self.tail(kit.chain(self, x)))
        model.tail.weight = model.head.weight
        return model

    state = shard(run, tied()).state_dict()
    with torch.device("meta"):
        model = shard(run, tied())
    model.load_state_dict(state, assign=True)
    if run.mesh is None:  # where `assign` unties too
        model.tail.weight = model.head.weight
    train(run, model)


@kit.case_on_net(refused="holds another rank's shard")
def load_what_another_rank_saved(run: CaseRun, model: Any) -> None:
    for rank in run.ranks:
        torch.save(model.state_dict(), run.folder / f"{rank}.pt")
    run.barrier()
    model.load_state_dict(torch.load(run.folder / f"{(run.rank + 1) % run.world}.pt"))
    train(run, model)


@case(fsdp2_limit=ONLY_DTENSORS)
def whole_state_given_to_the_optimizer(run: CaseRun) -> None:
    plain = net()
    earlier = kit.adamw(plain)
    fit(plain)(0, 0).backward()
    earlier.step()
    model = shard(run, net())
    optimizer = kit.adamw(model)
    optimizer.load_state_dict(earlier.state_dict())
    train(run, model, optimizer=optimizer)


@case(refused="as it was before sharding")
def write_through_a_reference_from_before_sharding(run: CaseRun) -> None:
    model = net()
    weight = model.head.weight
    shard(run, model)
    weight.data[0].zero_()
    train(run, model)


class _FusedLoss(torch.autograd.Function):
    """Computes its gradients in the forward, row by row, as fused cross-entropy kernels do."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        of_weight, slopes = torch.zeros_like(weight), []
        for row in hidden.split(1):
            slopes.append((row @ weight.t()).cos())
            of_weight += slopes[-1].t() @ row
        ctx.save_for_backward(torch.cat(slopes) @ weight, of_weight)
        return (hidden @ weight.t()).sin().sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return tuple(each * gradient for each in ctx.saved_tensors)


def _whole(weight: Tensor) -> Tensor:
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def _train_with_loss(run: CaseRun, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
    """The model leaves its head to the loss. Ranks have different numbers of rows."""
    model = shard(run, net(lambda self, x: self.b(self.a(x))))

    def of_rank(rank: int, step: int) -> Tensor:
        return loss(model(data(rank, step, 2 + rank)), model.head.weight)

    train(run, model, of_rank)


@case()
def loss_multiplies_by_the_heads_weight(run: CaseRun) -> None:
    _train_with_loss(run, lambda hidden, weight: error(hidden @ weight.T))


@case()
def loss_takes_the_heads_full_tensor(run: CaseRun) -> None:
    _train_with_loss(run, lambda hidden, weight: error(F.linear(hidden, _whole(weight))))


@case()
def loss_in_checkpointed_chunks(run: CaseRun) -> None:
    def loss(hidden: Tensor, weight: Tensor) -> Tensor:
        def part(chunk: Tensor) -> Tensor:
            return error(F.linear(chunk, weight))

        return torch.stack(
            [checkpoint(part, c, use_reentrant=False) for c in hidden.split(1)]
        ).sum()

    _train_with_loss(run, loss)


@case()
def fused_loss_is_given_the_heads_weight(run: CaseRun) -> None:
    _train_with_loss(run, _FusedLoss.apply)
