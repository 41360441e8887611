"""Saves and loads at a bad moment, on too few ranks, or of files that need more than a copy."""

import errno
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader, get_worker_info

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


def _rename_files_only(path: Path, target: Any) -> Path:
    if path.is_dir():
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
    os.rename(path, target)
    return Path(target)


@kit.case_on_net()
def save_on_a_mount_that_cannot_rename_folders(run: CaseRun, model: Any) -> None:
    train(run, model, optimizer=(optimizer := kit.sgd(model)), steps=range(1))
    with mock.patch.multiple(Path, rename=_rename_files_only, replace=_rename_files_only):
        run.adapter.save(run.folder / "checkpoint", model, optimizer)
    _record_what_was_saved(run)


def _terminated_at_one(step: Any) -> Any:
    """Runs in a loader's worker, which a launcher signals together with its rank."""
    if step == 1 and get_worker_info():
        signal.raise_signal(signal.SIGTERM)
    return step


@kit.case_on_net(fsdp2_limit="a data loader's workers end on SIGTERM")
def save_after_a_sigterm_that_reaches_the_loaders_worker(run: CaseRun, model: Any) -> None:
    optimizer = kit.sgd(model)
    steps: Any = range(kit.STEPS)
    workers: Any = {} if run.mesh is None else {"num_workers": 1, "multiprocessing_context": "fork"}
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        loader = DataLoader(steps, batch_size=None, collate_fn=_terminated_at_one, **workers)
        for step in loader:
            train(run, model, optimizer=optimizer, steps=range(step, step + 1))
    finally:
        signal.signal(signal.SIGTERM, before)
    run.adapter.save(run.folder / "checkpoint", model, optimizer)
    _record_what_was_saved(run)


@dataclass
class _MakesFolder:
    """When it is unpickled."""

    path: Path

    def __reduce__(self) -> Any:
        return os.makedirs, (str(self.path), 0o700, True)


@kit.case_on_net(refused="could run any code", fsdp2_limit="a checkpoint is a trusted pickle")
def checkpoint_that_would_run_code(run: CaseRun, model: Any) -> None:
    trace = run.folder / "trace"
    if run.mesh is not None:
        (optimizer := kit.sgd(model)).param_groups[0]["note"] = _MakesFolder(trace)
        run.adapter.save(run.folder / "checkpoint", model, optimizer)
        optimizer.param_groups[0]["note"] = None
        run.adapter.load(run.folder / "checkpoint", model, optimizer)
    run.record("whether it ran", trace.exists())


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
