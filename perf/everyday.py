"""What a script does besides its training step, written once for both engines."""

import copy
from functools import cached_property

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

# Width and layers of a Llama.
SIZES = {"many small tensors": (64, 12), "few large tensors": (768, 2)}
JOBS = {}


class Script:
    """A sharded Llama that has taken a step, and has gradients."""

    def __init__(self, engine, size, folder):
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
        self.engine, self.folder, self.plain = engine, folder, LlamaForCausalLM(config)
        self.model, self.tokens = self.sharded(), torch.randint(1024, (1, 16))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.backward()
        self.optimizer.step()

    def sharded(self):
        model = copy.deepcopy(self.plain)
        for unit in *model.model.layers, model:
            self.engine.fully_shard(unit)
        return model

    def backward(self, model=None):
        (model or self.model)(self.tokens, labels=self.tokens).loss.backward()

    @cached_property
    def average(self):
        return [param.detach().clone() for param in self.model.parameters()]


def job(name):
    """Register a function that is given a `Script`, and returns what is timed."""
    return lambda prepare: JOBS.setdefault(name, prepare)


@job("sharding, and the first passes")
def _(script):
    return lambda: script.backward(script.sharded())


@job("evaluation")
def _(script):
    model = script.sharded()
    return torch.no_grad()(lambda: model(script.tokens))


@job("generate")
def _(script):
    model = script.sharded()
    return lambda: model.generate(script.tokens, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)


@job("passes with a hook on each gradient")
def _(script):
    for param in (model := script.sharded()).parameters():
        param.register_post_accumulate_grad_hook(lambda param: None)
    return lambda: script.backward(model)


@job("torch's clip_grad_norm_")
def _(script):
    return lambda: torch.nn.utils.clip_grad_norm_(script.model.parameters(), 1e6)


@job("logging each gradient's norm")
def _(script):
    return lambda: [p.grad.norm().full_tensor().item() for p in script.model.parameters()]


@job("counting parameters")
def _(script):
    return lambda: sum(p.numel() for p in script.model.parameters() if p.requires_grad)


@job("a moving average, through .data")
def _(script):
    def update():
        for average, param in zip(script.average, script.model.parameters(), strict=True):
            average.data.mul_(0.99).add_(param.data, alpha=0.01)

    return update


@job("a moving average, batched")
def _(script):
    params = list(script.model.parameters())
    return torch.no_grad()(lambda: torch._foreach_lerp_(script.average, params, 0.01))


class SignSGD(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.add_(param.grad.sign(), alpha=-1e-9)


OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, lr=1e-9),
    "fused AdamW": lambda params: torch.optim.AdamW(params, lr=1e-9, fused=True),
    "SGD": lambda params: torch.optim.SGD(params, lr=1e-9, momentum=0.9),
    "an optimizer of one's own": SignSGD,
}
for name, make in OPTIMIZERS.items():
    job(name)(lambda script, make=make: make(script.model.parameters()).step)


@job("state_dict")
def _(script):
    return script.model.state_dict


@job("load_state_dict")
def _(script):
    state = {name: value.clone() for name, value in script.model.state_dict().items()}
    return lambda: script.model.load_state_dict(state)


@job("torch's whole state dict")
def _(script):
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    return lambda: states.get_model_state_dict(script.model, options=options)


def _state(script):
    model, optimizer = states.get_state_dict(script.model, script.optimizer)
    return {"model": model, "optimizer": optimizer}


@job("saving with torch's checkpoints")
def _(script):
    return lambda: dcp.save(_state(script), checkpoint_id=f"{script.folder}/saved")


@job("loading with torch's checkpoints")
def _(script):
    dcp.save(_state(script), checkpoint_id=(path := f"{script.folder}/loaded"))
    dist.barrier()
    return lambda: dcp.load(_state(script), checkpoint_id=path)
