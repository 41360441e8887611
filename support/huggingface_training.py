"""One small fine-tuning job, for the stock Trainer and for ours."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from fsdp_impl.harness.records import snapshot
from support.huggingface_models import gradients, joined, tokens

STEPS = 4


def examples(count, seed=0):
    """From 2 to 19 tokens long, so that ranks and microbatches have very different counts."""
    return [{"input_ids": tokens(seed + i, 1, 2 + 7 * i % 18)[0].cpu()} for i in range(count)]


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def arguments(folder, kind=hf.TrainingArguments, **changes):
    usual = {
        "output_dir": str(folder),
        "use_cpu": torch.get_default_device().type == "cpu",
        "ddp_backend": dist.get_backend() if dist.is_initialized() else None,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,  # or Adam turns the rounding of a zero gradient into a whole step
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(**{**usual, **copy.deepcopy(changes)})  # a Trainer writes into nested options


def trainer_for(kind, model, args, **options):
    usual = {"train_dataset": examples(22), "eval_dataset": examples(7, 100)}
    trainer = kind(model=model, args=args, **{"data_collator": collate, **usual, **options})
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


@dataclass
class Run(hf.TrainerCallback):
    """What one rank saw. Tensors are that rank's pieces."""

    gradients: dict = field(default_factory=dict)  # of the first step, after clipping
    weights: dict = field(default_factory=dict)
    log: list = field(default_factory=list)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients = self.gradients or gradients(model)

    def on_train_end(self, args, state, control, model, **_):
        self.weights = snapshot(dict(model.named_parameters()))
        self.log = state.log_history

    def curve(self, key):
        return [entry[key] for entry in self.log if key in entry]


def train(trainer, resume=None):
    trainer.add_callback(run := Run())
    # A sampler draws on the CPU, whatever the tests' default device is.
    with nullcontext() if trainer.args.device.type == "cpu" else torch.device("cpu"):
        trainer.train(resume)
    return run


def whole(runs):
    """The ranks' runs as one."""
    gradient, weight = ([getattr(run, kind) for run in runs] for kind in ("gradients", "weights"))
    return Run(joined(gradient), joined(weight), runs[0].log)


def assert_same_run(ours, stock, **tolerances):
    for key in "loss", "grad_norm", "learning_rate", "eval_loss":
        curves = torch.tensor(ours.curve(key)), torch.tensor(stock.curve(key))
        torch.testing.assert_close(*curves, **tolerances)
    assert len(stock.curve("loss")) >= STEPS
    torch.testing.assert_close(ours.weights, stock.weights, **tolerances)
