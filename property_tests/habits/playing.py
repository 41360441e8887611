"""Train a model with habits, on one rank of an engine or on the global batch in one process."""

import contextlib

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from fsdp_impl.harness.cases.programs import kit
from property_tests.habits.habits import HABITS, WRAPPERS

_WITH_A_WEIGHT_OF_THEIR_OWN = (
    "function_fills_a_shared_buffer",
    "function_adds_to_grad",
    "swaps_its_data_for_one_call",
    "clamps_it",
    "freezes_it_for_one_call",
)


def _matrix():
    return nn.Parameter(torch.randn(kit.WIDTH, kit.WIDTH) / 3)


class _Layer(nn.Module):
    def __init__(self, spec, neighbour, shared):
        super().__init__()
        self.spec, self.neighbour, self.shared, self.notes = spec, neighbour, shared, {}
        self.w, self.gain, self.teacher = _matrix(), kit.weight(kit.WIDTH), kit.ones()
        for name in _WITH_A_WEIGHT_OF_THEIR_OWN:
            if name in spec.habits:
                setattr(self, name, _matrix())
        self.plain = nn.Linear(kit.WIDTH, kit.WIDTH, bias=False)
        if "parametrizes_for_one_call" in spec.habits:
            self.shifted = nn.Linear(kit.WIDTH, kit.WIDTH, bias=False)
        if "calls_a_parametrized_child" in spec.habits:
            self.child = nn.utils.parametrizations.weight_norm(kit.linear())
        self.requires_grad_(not spec.frozen)
        self.teacher.requires_grad_(False)

    def work(self, x):
        for name in self.spec.habits:
            x = x + HABITS[name](self, x).tanh()
        return x

    def forward(self, x):
        return WRAPPERS[self.spec.inside](self, self.work, x)


class _Model(nn.Module):
    def __init__(self, specs, shared):
        super().__init__()
        self.first, self.layers = kit.linear(), nn.ModuleList()
        for index, spec in enumerate(specs):
            layer = _Layer(spec, lambda index=index: self.layers[index - 1], shared)
            self.layers.append(layer)
            if spec.tied_to_first:
                layer.w = self.layers[0].w

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = WRAPPERS[layer.spec.around](layer, layer, x)
        return x


def play(program, run):
    used_once = all(step.forwards == 1 for step in program.steps)
    model = _Model(program.layers, {} if run.mesh is not None and used_once else None)
    options = {"mesh": run.mesh}
    if program.offload:
        options["offload_policy"] = CPUOffloadPolicy()
    for layer in model.layers:
        if layer.spec.is_unit:
            run.adapter.fully_shard(layer, reshard_after_forward=layer.spec.reshard, **options)
    run.adapter.fully_shard(model, **options)
    optimizer, seeds, kept = kit.sgd(model), iter(range(100)), []

    def outputs():
        seed = next(seeds)
        y = model(torch.cat([kit.data(rank, seed) for rank in run.ranks]))
        for rank, rows in zip(run.ranks, y.chunk(len(run.ranks)), strict=True):
            run.record(f"output {seed} of rank {rank}", rows)
        return y

    for number, step in enumerate(program.steps):
        if step.evaluates_first:
            with torch.no_grad():
                outputs()
        for left in reversed(range(step.microbatches)):
            syncs = step.syncs_early or not left
            with contextlib.nullcontext() if syncs else run.adapter.no_sync(model):
                loss = sum(kit.error(outputs()) for _ in range(step.forwards)) / len(run.ranks)
                loss.backward()
            kept[:] = [loss] * step.keeps_loss
            del loss
        run.record_gradients(model, f"in step {number}")
        optimizer.step()
        optimizer.zero_grad()
    run.record_weights(model)
