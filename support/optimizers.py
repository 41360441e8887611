"""Optimizers as users write them, and training that must give one process's bits."""

import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import full_state_dict, optim_state_dict, shard_optimizer
from support.engine import Stack, batch, seeded, shard_blocks
from support.state import assert_same

MICROBATCHES = 12  # which every mesh in the tests divides


class Model(Stack):
    """Its head has one row, so most ranks own none of it."""

    def __init__(self, **options):
        super().__init__(**{"depth": 2, **options})
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.first.bias.requires_grad_(False)

    def forward(self, x, route=None):
        return super().forward(x, route) * self.scale


class Lamb(torch.optim.Optimizer):
    """Scales each tensor's update by two of its norms. It counts its steps in three ways."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "steps": 0})
        self.taken, self.state["clock"] = 0, torch.zeros(())

    def step(self, closure=None):
        loss = closure and closure()
        self.taken += 1
        self.state["clock"] += 1
        for group in self.param_groups:
            group["steps"] += 1
            rate = group["lr"] / (self.taken + group["steps"] + float(self.state["clock"])) ** 0.5
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    state["mean"] = 0.9 * state.get("mean", 0) + param.grad
                    state["norms"] = [*state.get("norms", [])[-1:], state["mean"].norm()]
                    state["pair"] = (param.grad.flatten()[:2].clone(), "text")
                    trust = (param.data.norm() + 0.1) / (sum(state["norms"]) + 0.1)
                    param.data = param.data - rate * trust * state["mean"]
        return loss


def matrices(model):
    return [param for param in model.parameters() if param.ndim == 2]


def muon_and_adamw(model):
    rest = [param for param in model.parameters() if param.ndim != 2]
    return [torch.optim.Muon(matrices(model), lr=0.02), torch.optim.AdamW(rest, lr=0.01)]


def in_groups(cls, **options):
    def make(model):
        rest = [param for param in model.parameters() if param.ndim != 2]
        return [cls([{"params": matrices(model)}, {"params": rest, "lr": 0.003}], **options)]

    return make


class Training:
    """With a mesh, sharded in reproducible mode. Without, one plain process."""

    def __init__(self, mesh, make, model=Model, offload=False, per_tensor=None, **options):
        self.model, self.mesh = seeded(model), mesh
        if mesh:
            shard_blocks(self.model, mesh, grad_reduction="sum", reproducible=True, **options)
        self.optimizers = make(self.model)
        vouched = {} if per_tensor is None else {"per_tensor": per_tensor}
        for optimizer in self.optimizers if mesh else ():
            assert shard_optimizer(optimizer, offload=offload, **vouched) is optimizer

    def backward(self, step, scale=lambda loss: loss):
        """Every other step leaves a block without gradients."""
        world, rank = (self.mesh.size(), dist.get_rank()) if self.mesh else (1, 0)
        for index in range(rank, MICROBATCHES, world):
            x = batch(step * MICROBATCHES + index, torch.float32)
            scale(self.model(x, [1] if step % 2 else None).square().mean()).backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return self

    def state(self):
        if self.mesh:
            return full_state_dict(self.model), optim_state_dict(self.model, self.optimizers)
        names = {param: name for name, param in self.model.named_parameters()}
        states = [item for optimizer in self.optimizers for item in optimizer.state.items()]
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        by_name = {
            "state": {names[p]: state for p, state in states if p in names and len(state)},
            "param_groups": [{**g, "params": [names[p] for p in g["params"]]} for g in groups],
        }
        return self.model.state_dict(), by_name


def assert_one_process(mesh, make, steps=3, **options):
    ours = Training(mesh, make, **options).train(range(steps))
    plain = Training(None, make, options.get("model", Model)).train(range(steps))
    assert_same(ours.state(), plain.state())
    return ours
