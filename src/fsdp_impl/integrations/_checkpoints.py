"""What a Trainer writes into its folders, and how it reads them again."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from fsdp_impl.api.whole import unsharded
from fsdp_impl.checkpoint.sharded import load_checkpoint, save_checkpoint
from fsdp_impl.checkpoint.whole import load_optim_state_dict
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError
from fsdp_impl.pretrained.export import export_safetensors
from fsdp_impl.pretrained.loading import open_weights
from fsdp_impl.state.adapters import is_adapted
from fsdp_impl.state.entry import assemble, state_call
from fsdp_impl.state.snapshot import seen_by_all

SHARDS = "sharded_state"  # in a Trainer's checkpoint, the folder that `save_checkpoint` writes


class Checkpointing(transformers.Trainer):
    """The stock folder layout, with the optimizer in a checkpoint that loads on any mesh."""

    _is_unsharded = False  # as it is for a subclass's `_save`

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            team = Team.world()
            with team.together("resume"):
                found = _to_resume(resume_from_checkpoint, self.args.output_dir)
            resume_from_checkpoint = team.broadcast(str(found))
            seen_by_all(team, "resume", Path(resume_from_checkpoint, SHARDS))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_unsharded:
            raise FSDPError("One rank cannot save a sharded model. Call save_model on every rank.")
        super()._save(*args, **kwargs)

    @property
    def _has_own_save(self) -> bool:
        """Whether a subclass overrides `_save`, as sentence-transformers' trainer does."""
        others = set(type(self).__mro__) - {Checkpointing, transformers.Trainer}
        return any("_save" in vars(cls) for cls in others)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that `from_pretrained` loads. Every rank calls this."""
        folder = self.args.output_dir if output_dir is None else output_dir
        if self._has_own_save:
            self._save_as_stock(folder)
        else:
            self._export(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_as_stock(self, folder: str) -> None:
        team = meet_to_save(self.model, task := f"save to {folder}")
        self._is_unsharded = True
        try:
            with unsharded(self.model), team.together(task):
                transformers.Trainer.save_model(self, folder, _internal_call=True)
        finally:
            self._is_unsharded = False

    def _export(self, folder: str) -> None:
        if is_adapted(self.model):
            save_adapters(self.model, folder, writes=self.args.should_save)
        else:
            export_safetensors(self.model, folder)
        with Team.world().together(f"save to {folder}"):
            if self.args.should_save:
                processor = self.processing_class
                if processor is None:
                    processor = getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, Path(folder, TRAINING_ARGS_NAME))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()  # until the first rank has finished, and rotated

    def _save_rng_state(self, output_dir: str) -> None:
        # The trainer's state is written next, and says that the checkpoint is whole.
        with Team.world().together(f"save to {output_dir}"):
            super()._save_rng_state(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict(), "batch_size": self._step_size()}
        state = Path(output_dir, SHARDS), self.model, self._plain_optimizer()
        save_checkpoint(*state, extra=extra, ignore_frozen_params=is_adapted(self.model))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # The shards of a whole model are loaded together with the optimizer's.
        if is_adapted(self.model) or not Path(resume_from_checkpoint, SHARDS).exists():
            self._load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        shards = Path(self.state.best_model_checkpoint, SHARDS)
        if self._has_own_save and Team.world().largest(shards.exists())[0]:  # its layout is unknown
            load_checkpoint(shards, self.model, ignore_frozen_params=is_adapted(self.model))
        else:
            self._load_weights(self.state.best_model_checkpoint)

    def _load_weights(self, folder: str) -> None:
        if is_adapted(self.model):
            with Team.world().together(f"load the adapters in {folder}"):
                super()._load_from_checkpoint(folder)
        else:
            open_weights(self.model, folder).load_into(self.model, self.args.device)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if Path(checkpoint, SHARDS).exists():
            state = Path(checkpoint, SHARDS), self.model, self._plain_optimizer()
            extra = load_checkpoint(*state, ignore_frozen_params=is_adapted(self.model))
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            if extra["batch_size"] != self._step_size() and not self.args.ignore_data_skip:
                warnings.warn(
                    f"{checkpoint} was trained with {extra['batch_size']} examples a step, and "
                    f"this run takes {self._step_size()}, so it goes on from another place in the "
                    "data. Keep ranks x batch size x gradient_accumulation_steps the same.",
                    stacklevel=2,
                )
        elif Path(checkpoint, OPTIMIZER_NAME).exists():
            self._load_stock_optimizer(Path(checkpoint))
        else:
            warnings.warn(
                f"{checkpoint} holds only weights, so the optimizer and the learning rate "
                "schedule start again.",
                stacklevel=2,
            )

    def _load_stock_optimizer(self, folder: Path) -> None:
        """The stock Trainer stores whole tensors, under each parameter's position."""
        team, optimizer, state = Team.world(), self._plain_optimizer(), None
        with team.together(f"load the optimizer in {folder}"):
            scheduler = torch.load(folder / "scheduler.pt", weights_only=True)
            if team.leads:
                saved = torch.load(folder / OPTIMIZER_NAME, "cpu", weights_only=True, mmap=True)
                state = _by_name(saved, self.model, optimizer)
        load_optim_state_dict(self.model, optimizer, state)
        self.lr_scheduler.load_state_dict(scheduler)

    def _plain_optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate's wrappers
            optimizer = optimizer.optimizer
        return optimizer

    def _step_size(self) -> int:
        args = self.args
        ranks = 1 if args.accelerator_config.split_batches else args.world_size
        return ranks * args.train_batch_size * args.gradient_accumulation_steps


@state_call
def save_adapters(model: Any, folder: str, *, writes: bool) -> None:
    """peft gathers the adapters, and nothing else."""
    assemble(model, task := f"save to {folder}", otherwise=Team.world)
    with Team.world().together(task):
        model.save_pretrained(folder, is_main_process=writes)


@state_call
def meet_to_save(model: nn.Module, task: str) -> Team:
    """Only meets the other ranks: the user's code that follows may make such calls itself."""
    return assemble(model, task, otherwise=Team.world)


def _to_resume(wanted: bool | str | os.PathLike[str], output_dir: str) -> Path:
    if not isinstance(wanted, bool):
        if not _is_whole(Path(wanted)):
            raise FSDPError(
                f"{wanted} has no readable {TRAINER_STATE_NAME}, so it is not a Trainer's "
                "checkpoint, or its saving was cut short"
            )
        return Path(wanted)
    by_step = {
        int(match[1]): folder
        for folder in Path(output_dir).glob("*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", folder.name))
    }
    for step in sorted(by_step, reverse=True):
        if _is_whole(by_step[step]):
            return by_step[step]
        warnings.warn(f"Passing over {by_step[step]}, whose saving was cut short.", stacklevel=3)
    raise FSDPError(f"{output_dir} holds no whole checkpoint")


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def _by_name(saved: Any, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    theirs, ours = (
        [group["params"] for group in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if (sizes := list(map(len, theirs))) != (own_sizes := list(map(len, ours))):
        raise FSDPError(f"its groups have {sizes} parameters, and this optimizer's {own_sizes}")
    name_of = {param: name for name, param in model.named_parameters()}
    names = {
        index: name_of[param]
        for indices, params in zip(theirs, ours, strict=True)
        for index, param in zip(indices, params, strict=True)
    }
    return {
        "state": {names[index]: state for index, state in saved["state"].items()},
        "param_groups": [
            {**group, "params": [names[index] for index in group["params"]]}
            for group in saved["param_groups"]
        ],
    }
