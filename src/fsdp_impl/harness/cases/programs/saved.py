"""Saving and loading, which must leave the run as it would have been."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, fit, net, shard, train
from fsdp_impl.harness.cases.programs.paths import SAME_ORDER
from fsdp_impl.harness.cases.run import CaseRun


def _resume(
    run: CaseRun, build: Callable[[], Any], loss: Callable[[Any], Any] = fit, **options: Any
) -> None:
    model = shard(run, build(), **options)
    optimizer = kit.adamw(model)
    train(run, model, loss(model), optimizer=optimizer, steps=range(2))
    run.adapter.save(run.folder / "checkpoint", model, optimizer)
    model = shard(run, build(), **options)
    optimizer = kit.adamw(model)
    run.adapter.load(run.folder / "checkpoint", model, optimizer)
    train(run, model, loss(model), optimizer=optimizer, steps=range(2, 4))


@case()
def resume(run: CaseRun) -> None:
    _resume(run, net)


@case()
def resume_with_a_parameter_that_never_had_a_gradient(run: CaseRun) -> None:
    _resume(run, lambda: net(spare=kit.linear()))


@case()
def resume_before_a_unit_first_runs(run: CaseRun) -> None:
    def late_b(model: Any) -> Callable[[int, int], Tensor]:
        return lambda rank, step: error(model(data(rank, step), "a" if step < 2 else "ab"))

    _resume(run, lambda: net(kit.routed), late_b)


@case(fsdp2_limit=SAME_ORDER)
def resume_after_ranks_skip_repeat_and_reorder_units(run: CaseRun) -> None:
    """On a 2-D mesh the save fails if the replicas have drifted by a bit."""
    routes = ("abc", "cba", "b", "cabca", "ac")

    def dropping(model: Any) -> Callable[[int, int], Tensor]:
        run.adapter.allow_unused(model)
        return lambda rank, step: error(model(data(rank, step), routes[(rank + step) % 5]))

    _resume(run, lambda: net(kit.routed, c=kit.block()), dropping, reshard_after_forward=True)


def _resume_without_frozen_weights(run: CaseRun, seed_of_base: int) -> None:
    def build(seed: int) -> tuple[Any, torch.optim.Optimizer]:
        torch.manual_seed(seed)
        model = shard(run, net(a=kit.block().requires_grad_(False)))
        return model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)

    model, optimizer = build(0)
    train(run, model, optimizer=optimizer, steps=range(2))
    run.adapter.save(run.folder / "checkpoint", model, optimizer, ignore_frozen_params=True)
    model, optimizer = build(seed_of_base)
    run.adapter.load(run.folder / "checkpoint", model, optimizer, ignore_frozen_params=True)
    train(run, model, optimizer=optimizer, steps=range(2, 4))


@case()
def resume_without_the_frozen_weights(run: CaseRun) -> None:
    _resume_without_frozen_weights(run, 0)


@case(refused="Load the same base first", fsdp2_limit="what is left out is the user's to load")
def resume_on_other_frozen_weights(run: CaseRun) -> None:
    _resume_without_frozen_weights(run, 1)


@kit.case_on_net()
def a_thread_reads_the_weights_while_the_model_runs(run: CaseRun, model: Any) -> None:
    with ThreadPoolExecutor(1) as thread:
        weights = thread.submit(list, run.adapter.stream_weights(model, max_bytes=1))
        for number in range(5):
            kit.evaluate(run, model, f"in forward {number}")
    for name, tensor in weights.result():
        run.record(f"whole {name}", tensor)


@kit.case_on_net()
def optimizer_state_read_before_the_first_step(run: CaseRun, model: Any) -> None:
    optimizer = kit.adamw(model)
    run.adapter.optimizer_state(model, optimizer)
    train(run, model, optimizer=optimizer)


@kit.case_on_net()
def checkpoint_saved_before_the_first_step(run: CaseRun, model: Any) -> None:
    optimizer = kit.adamw(model)
    run.adapter.save(run.folder / "checkpoint", model, optimizer)
    train(run, model, optimizer=optimizer)


@kit.case_on_net()
def optimizer_state_loaded_while_gradients_are_pending(run: CaseRun, model: Any) -> None:
    first, second = kit.adamw(model), kit.adamw(model)
    train(run, model, optimizer=first, steps=range(2))
    state = run.adapter.optimizer_state(model, first)

    def load(step: int) -> None:
        run.adapter.load_optimizer_state(model, second, state)

    train(run, model, optimizer=second, steps=range(2, 3), before_step=load)


@kit.case_on_net()
def whole_weights_read_and_loaded_after_evaluation(run: CaseRun, model: Any) -> None:
    optimizer = kit.sgd(model)
    kit.evaluate(run, model, "at first")
    for name, tensor in run.adapter.full_weights(model).items():
        run.record(f"whole {name}", tensor)
    run.adapter.load_full_weights(model, net().state_dict())
    train(run, model, optimizer=optimizer)


# Llama computes its norms and rotations in float32 whatever its dtype.
@case(
    tolerance=100 * 2**-24,
    imports=("transformers.models.llama.modeling_llama",),
    fsdp2_limit="buffers outside the state dict are the user's to rebuild after to_empty",
)
def llama_built_on_meta_then_loaded(run: CaseRun) -> None:
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    config = LlamaConfig(
        vocab_size=7,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    folder = run.folder / "llama"
    if run.rank == 0:
        # Not save_pretrained, which writes nothing if the one process is played by another rank.
        config.save_pretrained(folder)
        weights = LlamaForCausalLM(config).state_dict()
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    run.barrier()
    with torch.device("meta"):
        empty = LlamaForCausalLM(config)
    model = run.adapter.pretrained(folder, empty, run.mesh)
    for rank in run.ranks:
        run.record(f"loss of rank {rank}", model(kit.tokens(rank), labels=kit.tokens(rank)).loss)
