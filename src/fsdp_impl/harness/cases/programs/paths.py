"""Programs in which the data decides what each rank runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, fit, module, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun

SAME_ORDER = "all ranks must run the same units in the same order"
SAME_CALLS = "all ranks must call the model equally often"


def _either(run: CaseRun, **spare: Any) -> tuple[Any, Callable[[int, int], Tensor]]:
    """One unit with `a` and `b`: the first rank's loss is sum(a), the others' 100 * sum(b)."""
    unit = module(
        lambda self, rank: 100 * self.b.sum() if rank else self.a.sum(),
        a=kit.ones(),
        b=kit.ones(),
        **spare,
    )
    model = shard(run, module(lambda self, rank: self.u(rank), u=unit))
    run.adapter.allow_unused(model)
    return model, lambda rank, step: model(rank)


@case()
def ranks_use_different_parameters_of_a_unit(run: CaseRun) -> None:
    train(run, *_either(run))


@case(fsdp2_limit="its option for unused parameters gives them zero gradients")
def parameter_that_no_rank_uses(run: CaseRun) -> None:
    model, loss = _either(run, unused=kit.ones())
    train(run, model, loss, optimizer=kit.adamw(model))


def _routed_net(run: CaseRun, forward: Callable[..., Any] = kit.routed) -> Any:
    model = shard(run, net(forward, c=kit.block(), v=kit.linear()))
    run.adapter.allow_unused(model)
    return model


def _follow(model: Any, *routes: str) -> Callable[[int, int], Tensor]:
    """The loss when each step has a line of routes, which the ranks take in turn."""

    def loss(rank: int, step: int) -> Tensor:
        choices = routes[step % len(routes)].split(" ")
        return error(model(data(rank, step), choices[rank % len(choices)]))

    return loss


def _train_on(run: CaseRun, *routes: str, forward: Callable[..., Tensor] = kit.routed) -> None:
    model = _routed_net(run, forward)
    train(run, model, _follow(model, *routes), steps=range(max(kit.STEPS, len(routes))))


@case(fsdp2_limit=SAME_ORDER)
def only_one_rank_has_an_image(run: CaseRun) -> None:
    _train_on(run, "vab ab ab ab")


@case(fsdp2_limit=SAME_ORDER)
def ranks_pick_different_experts(run: CaseRun) -> None:
    _train_on(run, "a b c b", "b b a a", "c a a b")


@case(fsdp2_limit=SAME_ORDER)
def layers_dropped_at_random(run: CaseRun) -> None:
    _train_on(run, "abc ac bc ab", "b abc c ", " ab abc a")


@case(fsdp2_limit=SAME_ORDER)
def ranks_repeat_a_unit_unequally(run: CaseRun) -> None:
    _train_on(run, "ab aaab aab ab", "aaab ab ab aab")


@case(fsdp2_limit=SAME_ORDER)
def ranks_run_units_in_other_orders(run: CaseRun) -> None:
    _train_on(run, "abc cba bca acb")


@case(fsdp2_limit=SAME_ORDER)
def paths_part_after_steady_steps(run: CaseRun) -> None:
    _train_on(run, "abc", "abc", "abc", "abc ac abc vabc", "abc")


@case()
def all_ranks_change_path_together(run: CaseRun) -> None:
    model = shard(run, net(kit.routed, c=kit.block()))
    train(run, model, _follow(model, "abc", "abc", "ca", "b", "abc"), steps=range(5))


def _checkpointing(reentrant: bool) -> Callable[..., Tensor]:
    return lambda self, x, route: kit.recomputed(reentrant, *route)(self, x)


@case(fsdp2_limit=SAME_ORDER)
def different_paths_under_checkpointing(run: CaseRun) -> None:
    _train_on(run, "abc ca b ", "b aab abc c", forward=_checkpointing(False))


@case(fsdp2_limit=SAME_ORDER)
def different_paths_under_reentrant_checkpointing(run: CaseRun) -> None:
    _train_on(run, "abc ca b ", "b aab abc c", forward=_checkpointing(True))


@case(fsdp2_limit=SAME_ORDER)
def different_paths_while_accumulating(run: CaseRun) -> None:
    model = _routed_net(run)
    loss = _follow(model, "va b b b", "b c c b", "c c a c")

    def backward(step: int) -> None:
        with run.adapter.no_sync(model):
            run.loss(loss, 2 * step).backward()
        run.loss(loss, 2 * step + 1).backward()

    train(run, model, backward=backward)


@case(fsdp2_limit=SAME_ORDER)
def different_paths_in_evaluation(run: CaseRun) -> None:
    model = _routed_net(run)
    loss = _follow(model, "a b c ab", "cb  abc b")
    with torch.no_grad():
        for step in range(kit.STEPS):
            for rank in run.ranks:
                run.record(f"loss of rank {rank} in batch {step}", loss(rank, step))


@case(fsdp2_limit=SAME_ORDER)
def ranks_take_their_loss_from_different_heads(run: CaseRun) -> None:
    model = _routed_net(run, lambda self, x: [unit(self.head(x)) for unit in (self.a, self.b)])
    train(run, model, lambda rank, step: error(model(data(rank, step))[(rank + step) % 2]))


@case(fsdp2_limit=SAME_ORDER)
def one_rank_touches_no_parameter(run: CaseRun) -> None:
    model = _routed_net(run, lambda self, x, idle: x * 2 if idle else kit.chain(self, x))

    def loss(rank: int, step: int) -> Tensor:
        return error(model(data(rank, step).requires_grad_(), rank == step))

    train(run, model, loss)


@kit.case_on_net()
def one_rank_has_an_empty_batch(run: CaseRun, model: Any) -> None:
    train(run, model, lambda rank, step: error(model(data(rank, step, rows=2 * rank))))


@kit.case_on_net(refused="out of step", fsdp2_limit=SAME_CALLS)
def ranks_call_the_root_unequally(run: CaseRun, model: Any) -> None:
    train(run, model, lambda rank, step: error(_generate(model, rank, 3 if rank else 2)))


@kit.case_on_net(refused="optimizer steps were taken since the last pass", fsdp2_limit=SAME_CALLS)
def ranks_take_turns_to_have_an_extra_microbatch(run: CaseRun, model: Any) -> None:
    def backward(step: int) -> None:
        for rank in run.ranks:
            for index in range(2 if rank == step else 1):
                (fit(model)(rank, step + index) / len(run.ranks)).backward()

    train(run, model, backward=backward, steps=range(run.world))


def _generate(model: Any, rank: int, length: int) -> Tensor:
    x = data(rank)
    for _ in range(length):
        x = model(x)
    return x


def _sample(run: CaseRun, model: Any, step: int, length: Callable[[int], int]) -> None:
    with torch.no_grad():
        for rank in run.ranks:
            run.record(f"sample {step} of rank {rank}", _generate(model, rank, length(rank)))


@kit.case_on_net(refused="out of step", fsdp2_limit=SAME_CALLS)
def only_the_first_rank_generates(run: CaseRun, model: Any) -> None:
    train(run, model, after_step=lambda step: _sample(run, model, step, lambda r: 0 if r else 3))


def _sample_unsharded(run: CaseRun, length: Callable[[int], int]) -> None:
    model = shard(run, net())

    def sample(step: int) -> None:
        with run.adapter.unsharded(model):
            _sample(run, model, step, length)

    train(run, model, after_step=sample)


@case()
def only_the_first_rank_generates_while_unsharded(run: CaseRun) -> None:
    _sample_unsharded(run, lambda rank: 0 if rank else 3)


@case()
def ranks_generate_unequal_lengths_while_unsharded(run: CaseRun) -> None:
    _sample_unsharded(run, lambda rank: 2 + rank)


@case(refused="Ranks take different paths", fsdp2_limit=SAME_ORDER)
def compiled_ranks_run_different_units(run: CaseRun) -> None:
    model = net(kit.routed)
    is_hybrid = run.mesh is not None and run.mesh.ndim == 2
    run.adapter.data_parallel(model, run.mesh, "hybrid_shard" if is_hybrid else "fully_shard")
    compiled = model if run.mesh is None else torch.compile(model, backend="aot_eager")
    for rank in run.ranks:
        run.record(f"output for rank {rank}", compiled(data(rank), "ab"[rank % 2]))
