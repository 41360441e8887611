"""What a script does besides its training step, written once for both engines.

Each job has a model of its own, in the state that a script would have it in. Where this package
has a function of its own, FSDP2 does the same with torch's.
"""

import copy
import math
import os
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states

import fsdp_impl
from fsdp_impl.startup.huggingface import shard_on_the_cpu
from perf import malloc
from perf.ratios import Ratio
from perf.turns import FEWEST_ROUNDS, OneAtATime, job_by_job

# Width and layers of a Llama.
SMALL, LARGE = "many small tensors", "few large tensors"
SIZES = {SMALL: (64, 12), LARGE: (768, 2)}
SECONDS = 0.5  # that a job is measured for, if its fewest rounds take less
WHOLE = states.StateDictOptions(full_state_dict=True, cpu_offload=True)


class Job(NamedTuple):
    prepare: Callable  # is given a `Script`, and returns what is timed
    goal: float  # of the speed-up
    group: str | None  # in the gate, which leaves out the long jobs


JOBS = {}


def job(name, group=None, goal=1.0):
    return lambda prepare: JOBS.setdefault(name, Job(prepare, goal, group))


def speed_ups(turns, goal, effort):
    """By round, the second of `turns` over the first. A long job that meets its goal ends early."""
    ratios, start = [], None
    while True:
        order = -1 if len(ratios) % 2 else 1
        ours, rival = [turn() for turn in turns[::order]][::order]
        ratios.append(rival / ours)
        start = start or time.monotonic()  # the first round also prepares
        spent = (time.monotonic() - start) / SECONDS
        if len(ratios) >= FEWEST_ROUNDS and spent >= effort:
            return ratios
        if len(ratios) >= FEWEST_ROUNDS / 2 and spent >= 3 * effort and min(ratios) >= goal:
            return ratios


def measure(rig, size, names, folder, *, ends_early=True):
    """By job, its speed-up over FSDP2 in each round."""
    # Ranks are forked with what this process has imported.
    from transformers import LlamaForCausalLM, logging  # noqa: F401

    def prepare(engine):
        malloc.keep_freed_memory()
        logging.disable_progress_bar()

        def start(name):
            path = folder / size / engine.__name__ / str(names.index(name))
            step = JOBS[name].prepare(Script(engine, size, rig.device, path))
            return step if JOBS[name].group else _with(step, warm_ups=1)

        return OneAtATime({name: partial(start, name) for name in names})

    with job_by_job(rig, [partial(prepare, fsdp_impl), partial(prepare, fsdp)]) as teams:
        goals = {name: JOBS[name].goal if ends_early else math.inf for name in names}
        return {
            name: speed_ups([partial(turn, name) for turn in teams], goals[name], rig.effort)
            for name in names
        }


def summary(ratios):
    return Ratio.of(ratios, [1] * len(ratios))


def _with(function, **attributes):
    step = partial(function)
    vars(step).update(getattr(function, "__dict__", {}), **attributes)
    return step


@cache
def _llama(size):
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = SIZES[size]
    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config)


class Script:
    """A sharded Llama and its optimizer, which are made when a job first asks for them."""

    def __init__(self, engine, size, device, folder):
        self.engine, self.is_ours, self.folder = engine, engine is fsdp_impl, folder
        self.plain, self.tokens = _llama(size), torch.randint(1024, (1, 16), device=device)

    def shard(self, model):
        for unit in *model.model.layers, model:
            self.engine.fully_shard(unit)
        return model

    def on_meta(self):
        with torch.device("meta"):
            return type(self.plain)(self.plain.config)

    def backward(self, model):
        model(self.tokens, labels=self.tokens).loss.backward()
        return model

    @cached_property
    def model(self):
        """Just after a backward."""
        return self.backward(self.shard(copy.deepcopy(self.plain)))

    @cached_property
    def trained(self):
        """The model and its optimizer, between two steps."""
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        optimizer.step()
        optimizer.zero_grad()
        return self.model, optimizer


# Set-up and passes


@job("sharding, and the first passes")
def _(script):
    models = []
    return _with(
        lambda: script.backward(script.shard(models.pop())),
        before=lambda: models.append(copy.deepcopy(script.plain)),
    )


@job("initialising, beside one process")
def _(script):
    models = []

    def build():
        models[:] = [script.shard(script.on_meta()) if script.is_ours else script.on_meta()]

    def initialise():
        for param in models[0].to_empty(device=script.tokens.device).parameters():
            torch.nn.init.normal_(param, std=0.02) if param.ndim > 1 else torch.nn.init.ones_(param)

    return _with(initialise, before=build)


@job("evaluation", "passes", goal=1.5)
def _(script):
    model = script.trained[0].eval()
    return torch.no_grad()(lambda: model(script.tokens))


@job("generate", goal=1.5)
def _(script):
    model = script.trained[0].eval()
    return lambda: model.generate(script.tokens, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)


@job("passes with a hook on each gradient", "passes")
def _(script):
    for param in script.model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: None)
    return _with(lambda: script.backward(script.model), before=script.model.zero_grad)


# Parameters and gradients between passes


@job("torch's clip_grad_norm_", "at rest", goal=1.5)
def _(script):
    return lambda: torch.nn.utils.clip_grad_norm_(script.model.parameters(), 1e6)


@job("our clip_grad_norm_", "at rest")
def _(script):
    clip = (fsdp_impl if script.is_ours else torch.nn.utils).clip_grad_norm_
    return lambda: clip(script.model.parameters(), 1e6)


@job("logging each gradient's norm", "at rest")
def _(script):
    return lambda: [p.grad.norm().full_tensor().item() for p in script.model.parameters()]


@job("counting parameters", "at rest")
def _(script):
    return lambda: sum(p.numel() for p in script.model.parameters() if p.requires_grad)


@job("a moving average, through .data", "at rest")
def _(script):
    model, _ = script.trained
    averages = [param.detach().clone() for param in model.parameters()]

    def update():
        for average, param in zip(averages, model.parameters(), strict=True):
            average.data.mul_(0.99).add_(param.data, alpha=0.01)

    return update


@job("a moving average, batched", "at rest")
def _(script):
    params = list(script.trained[0].parameters())
    averages = [param.detach().clone() for param in params]
    return torch.no_grad()(lambda: torch._foreach_lerp_(averages, params, 0.01))


# Optimizers


class SignSGD(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.add_(param.grad.sign(), alpha=-1e-9)


OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=1e-9),
    "foreach AdamW": partial(torch.optim.AdamW, lr=1e-9, foreach=True),
    "fused AdamW": partial(torch.optim.AdamW, lr=1e-9, fused=True),
    "SGD": partial(torch.optim.SGD, lr=1e-9, momentum=0.9),
    "an optimizer of one's own": SignSGD,
}
for name, make in OPTIMIZERS.items():
    job(name, "optimizers")(lambda script, make=make: make(script.model.parameters()).step)


@job("Adafactor, beside one process")  # it raises on FSDP2
def _(script):
    if script.is_ours:
        return fsdp_impl.shard_optimizer(torch.optim.Adafactor(script.model.parameters())).step
    model = script.backward(copy.deepcopy(script.plain).to(script.tokens.device))
    return torch.optim.Adafactor(model.parameters()).step


@job("zero_grad", "optimizers")
def _(script):
    grads = {param: param.grad for param in script.model.parameters()}

    def restore():
        for param, grad in grads.items():
            param.grad = grad

    return _with(script.trained[1].zero_grad, before=restore)


# State dicts


@job("state_dict", "state")
def _(script):
    return script.trained[0].state_dict


@job("load_state_dict", "state")
def _(script):
    model, _ = script.trained
    state = {name: value.clone() for name, value in model.state_dict().items()}
    return lambda: model.load_state_dict(state)


@job("the optimizer's state dict, out and in", "state")
def _(script):
    _, optimizer = script.trained
    return lambda: optimizer.load_state_dict(optimizer.state_dict())


@job("torch's whole state dict", "state")
def _(script):
    return partial(states.get_model_state_dict, script.trained[0], options=WHOLE)


@job("torch's whole optimizer state")
def _(script):
    return partial(states.get_optimizer_state_dict, *script.trained, options=WHOLE)


def _whole(script):
    return script.plain.state_dict() if dist.get_rank() == 0 else {}


@job("loading torch's whole state dict")
def _(script):
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    return lambda: states.set_model_state_dict(script.trained[0], _whole(script), options=options)


def beside(name, rivals):
    """Register a job of this package's own. FSDP2 does the job that is named `rivals`."""
    return lambda ours: job(name)(lambda s: (ours if s.is_ours else JOBS[rivals].prepare)(s))


@beside("full_state_dict", "torch's whole state dict")
def _(script):
    return partial(fsdp_impl.full_state_dict, script.trained[0], rank0_only=True)


@beside("optim_state_dict", "torch's whole optimizer state")
def _(script):
    return partial(fsdp_impl.optim_state_dict, *script.trained, rank0_only=True)


@beside("load_full_state_dict", "loading torch's whole state dict")
def _(script):
    return lambda: fsdp_impl.load_full_state_dict(script.trained[0], _whole(script))


# Files


def _state(script):
    return dict(zip(("model", "optimizer"), states.get_state_dict(*script.trained), strict=True))


@job("saving with torch's checkpoints")
def _(script):
    return lambda: dcp.save(_state(script), checkpoint_id=script.folder)


@job("loading with torch's checkpoints")
def _(script):
    def load():
        dcp.load(state := _state(script), checkpoint_id=script.folder)
        states.set_state_dict(
            *script.trained, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    dcp.save(_state(script), checkpoint_id=script.folder)
    return load


@beside("save_checkpoint", "saving with torch's checkpoints")
def _(script):
    return partial(fsdp_impl.save_checkpoint, script.folder, *script.trained)


@beside("load_checkpoint", "loading with torch's checkpoints")
def _(script):
    fsdp_impl.save_checkpoint(script.folder, *script.trained)
    return partial(fsdp_impl.load_checkpoint, script.folder, *script.trained)


@job("export_safetensors")
def _(script):
    model, _ = script.trained

    def save_pretrained():
        if whole := states.get_model_state_dict(model, options=WHOLE):
            model.save_pretrained(script.folder, state_dict=whole)

    ours = partial(fsdp_impl.export_safetensors, model, script.folder)
    return ours if script.is_ours else save_pretrained


@job("auto_shard with pretrained weights")
def _(script):
    if dist.get_rank() == 0:
        script.plain.save_pretrained(script.folder)
    dist.barrier()
    if script.is_ours:
        return lambda: fsdp_impl.auto_shard(script.on_meta(), weights=script.folder)
    return lambda: script.shard(type(script.plain).from_pretrained(script.folder))


# The Trainer. These come last, since they change the process for good.


def _training(script, is_stock):
    """Set-up, four logged steps, an evaluation and a checkpoint."""
    import transformers

    from fsdp_impl.integrations.trainer import Trainer

    data = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (8, 16))]
    options = {"fsdp": True, "fsdp_config": {"version": 2}} if is_stock else {}
    options |= dict.fromkeys(("max_steps", "eval_steps", "save_steps"), 4)
    options |= {"eval_strategy": "steps", "logging_steps": 1, "per_device_train_batch_size": 1}
    options |= {"report_to": "none", "disable_tqdm": True, "use_cpu": script.tokens.is_cpu}

    def train():
        arguments = transformers.TrainingArguments(script.folder, **options)
        trainer = (transformers.Trainer if is_stock else Trainer)(
            copy.deepcopy(script.plain), arguments, train_dataset=data, eval_dataset=data
        )
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            trainer.train()
        assert isinstance(trainer.model, script.engine.FSDPModule)
        assert isinstance(trainer.model, fsdp_impl.FSDPModule) == script.is_ours

    if is_stock:
        _let_cpus_shard()
    return train


_let_cpus_shard = cache(partial(shard_on_the_cpu, always=False))


@job("our Trainer")
def _(script):
    return _training(script, is_stock=not script.is_ours)


@job("the stock Trainer, switched")
def _(script):
    if script.is_ours:
        fsdp_impl.install()
    return _training(script, is_stock=True)
