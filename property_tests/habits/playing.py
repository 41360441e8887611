"""Train a model with habits, on one rank of an engine or on the global batch in one process."""

import contextlib
import weakref

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from fsdp_impl import FSDPError
from fsdp_impl.harness.cases.programs import kit
from property_tests.habits.habits import HABITS, TRANSFORMS, WRAPPERS
from property_tests.habits.losses import LOSSES
from property_tests.searching import save

LEFT_WHOLE = "what was left whole"

# Habits with a weight of their own, and its rows.
_OWN_WEIGHTS = {
    "function_fills_a_shared_buffer": kit.WIDTH,
    "function_adds_to_grad": kit.WIDTH,
    "swaps_its_data_for_one_call": kit.WIDTH,
    "clamps_it": kit.WIDTH,
    "freezes_it_for_one_call": kit.WIDTH,
    "hooks_add_up_its_tiles": kit.WIDTH,
    "decays_it_in_a_backward": kit.WIDTH,
    "writes_without_a_trace": kit.WIDTH,
    "shares_a_gradient_that_is_scaled": len(kit.data(0)),
}


def _matrix(rows=kit.WIDTH):
    return nn.Parameter(torch.randn(rows, kit.WIDTH) / 3)


class _Layer(nn.Module):
    def __init__(self, spec, neighbour, shared):
        super().__init__()
        self.spec, self.neighbour, self.shared, self.notes = spec, neighbour, shared, {}
        self.w, self.gain, self.teacher = _matrix(), kit.weight(kit.WIDTH), kit.ones()
        self.storages, self.is_trained = {}, False
        for name, rows in _OWN_WEIGHTS.items():
            if name in spec.habits:
                setattr(self, name, _matrix(rows))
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
        for name in ("gain", *(name for name in self.spec.habits if name in _OWN_WEIGHTS)):
            self.storages[name] = weakref.ref(getattr(self, name).untyped_storage())
        if not self.spec.tied_to_first:
            self.storages["w"] = weakref.ref(self.w.untyped_storage())
        return WRAPPERS[self.spec.inside](self, self.work, x)


class _Model(nn.Module):
    def __init__(self, program, shared):
        super().__init__()
        self.first, self.layers = kit.linear(), nn.ModuleList()
        if program.loss != "reads_no_weight":
            self.head = self.first if program.head_is_tied else kit.linear()
        for index, spec in enumerate(program.layers):
            layer = _Layer(spec, lambda index=index: self.layers[index - 1], shared)
            self.layers.append(layer)
            if spec.tied_to_first:
                layer.w = self.layers[0].w

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = WRAPPERS[layer.spec.around](layer, layer, x)
        return x

    def whole_weights(self, *, awaiting_backward):
        """Those in memory that FSDP2 would have freed by now."""
        is_tied = any(layer.spec.tied_to_first for layer in self.layers[1:])
        return [
            f"layers.{index}.{name}"
            for index, layer in enumerate(self.layers)
            if not awaiting_backward or (layer.spec.is_unit and layer.spec.reshard)
            for name, reference in layer.storages.items()
            if (storage := reference()) is not None and storage.nbytes()
            if not (is_tied and (index, name) == (0, "w"))
        ]


def play(program, run):
    used_once = all(step.forwards == 1 for step in program.steps)
    model = _Model(program, {} if run.mesh is not None and used_once else None)
    options = {"mesh": run.mesh}
    if program.offload:
        options["offload_policy"] = CPUOffloadPolicy()
    for layer in model.layers:
        if layer.spec.is_unit:
            run.adapter.fully_shard(layer, reshard_after_forward=layer.spec.reshard, **options)
    run.adapter.fully_shard(model, **options)
    optimizer, seeds, kept = kit.sgd(model), iter(range(100)), []

    left_whole = {}

    def look_at_memory(when, **options):
        if run.mesh is not None and program.mesh[-1] > 1:  # or else the shards are the wholes
            for name in model.whole_weights(**options):
                left_whole.setdefault(name, when)

    def loss_of_a_forward():
        seed = next(seeds)
        x = torch.cat([kit.data(rank, seed) for rank in run.ranks])
        y = TRANSFORMS[program.transform](model, x)
        look_at_memory(f"after forward {seed}", awaiting_backward=True)
        for rank, rows in zip(run.ranks, y.chunk(len(run.ranks)), strict=True):
            run.record(f"output {seed} of rank {rank}", rows)
        return LOSSES[program.loss](model, y, run, seed)

    for number, step in enumerate(program.steps):
        if step.evaluates_first:
            with torch.no_grad():
                loss_of_a_forward()
        for left in reversed(range(step.microbatches)):
            syncs = step.syncs_early or not left
            with contextlib.nullcontext() if syncs else run.adapter.no_sync(model):
                loss = sum(loss_of_a_forward() for _ in range(step.forwards)) / len(run.ranks)
                loss.backward()
            kept[:] = [loss] * step.keeps_loss
            del loss
        look_at_memory(f"after the backwards of step {number}", awaiting_backward=False)
        run.record_gradients(model, f"in step {number}")
        optimizer.step()
        optimizer.zero_grad()
        if step.saves:
            save(run, model, optimizer)
    run.record_weights(model)
    if program.mesh[-1] > 1 and any("writes_without_a_trace" in s.habits for s in program.layers):
        run.record("a write that would be lost raises", run.mesh is None or _raises(model, run))
    run.record(LEFT_WHOLE, left_whole)  # last, so that it hides no wrong value


def _raises(model, run):
    """The first rank holds the row that is written to, so it must name the weight."""
    for layer in model.layers:
        layer.is_trained = True
    try:
        model(kit.data(run.rank))
        model.state_dict()  # where a device's verdict arrives
    except FSDPError as error:
        return run.rank > 0 or "writes_without_a_trace" in str(error)
    return False
