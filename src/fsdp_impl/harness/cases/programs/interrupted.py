"""Saves and loads at a bad moment, on too few ranks, or of files that need more than a copy."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdp_impl.errors import FSDPError
from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun

BETWEEN_STEPS = "state is saved between steps"


@contextmanager
def _signal_that_saves(run: CaseRun, model: Any, optimizer: Any) -> Iterator[Callable[..., None]]:
    """Gives a function that sends the signal."""
    before = signal.signal(
        signal.SIGUSR2, lambda *_: run.adapter.save(run.folder / "checkpoint", model, optimizer)
    )
    try:
        yield lambda *_: signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)


def _record_what_was_saved(run: CaseRun) -> None:
    model = shard(run, net())
    run.adapter.load(run.folder / "checkpoint", model, kit.sgd(model))
    run.record_weights(model, "as saved")


@case(refused="middle of a forward", fsdp2_limit=BETWEEN_STEPS)
def signal_handler_saves_during_a_bf16_forward(run: CaseRun) -> None:
    model = shard(run, net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with _signal_that_saves(run, model, kit.sgd(model)) as send:
        model.b[1].register_forward_hook(send)
        model(data(run.rank))
    _record_what_was_saved(run)


@kit.case_on_net(refused="out of step", fsdp2_limit="all ranks must save together")
def only_the_first_rank_saves(run: CaseRun, model: Any) -> None:
    optimizer = kit.sgd(model)

    def save(step: int) -> None:
        if run.rank == 0:
            run.adapter.save(run.folder / "checkpoint", model, optimizer)

    train(run, model, optimizer=optimizer, after_step=save)


@kit.case_on_net()
def failed_save_over_an_earlier_checkpoint(run: CaseRun, model: Any) -> None:
    optimizer = kit.sgd(model)
    train(run, model, optimizer=optimizer, steps=range(1))
    run.adapter.save(run.folder / "checkpoint", model, optimizer)
    train(run, model, optimizer=optimizer, steps=range(1, 2))
    if run.mesh is not None:  # what is right is that the save below leaves no trace
        optimizer.param_groups[0]["cannot be written"] = (step for step in range(2))
        with suppress(FSDPError, CheckpointException):
            run.adapter.save(run.folder / "checkpoint", model, optimizer)
    _record_what_was_saved(run)


@case(
    refused="without their scales",
    imports=("transformers.models.llama.modeling_llama",),
    fsdp2_limit="weights are copied as they are, and scales are the user's to apply",
)
def fp8_weights_with_separate_scales(run: CaseRun) -> None:
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=7, num_hidden_layers=1, **sizes)
    weights = LlamaForCausalLM(config).state_dict()
    weights["lm_head.weight"] = torch.full((7, 4), 448.0).to(torch.float8_e4m3fn)
    weights["lm_head.weight_scale"] = scale = torch.tensor(2.0**-13)
    if run.mesh is None:
        run.record("head", weights["lm_head.weight"].to(scale.dtype) * scale)
        return
    if run.rank == 0:
        save_file(weights, run.folder / "model.safetensors")
    run.barrier()
    with torch.device("meta"):
        empty = LlamaForCausalLM(config)
    run.record("head", run.adapter.pretrained(run.folder, empty, run.mesh).lm_head.weight)
