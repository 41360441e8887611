"""Carry out a program's actions, on one rank of an engine or for all ranks in one process."""

import contextlib

import torch

from fsdp_impl.harness.cases.programs.kit import data, error
from property_tests.programs import program as p
from property_tests.programs.model import Model, Planted, Route
from property_tests.searching import save


def play(program, run):
    player = _Player(program, run)
    for action in program.actions:
        player.now += 1
        if isinstance(action, p.Clip | p.Step) and player.unsynced:
            if action.careless:  # The engine must finish the reduction itself, never refuse.
                player.act(action)
                return
            player.act(p.Backward())
        player.act(action)
    player.now += 1
    player.act(p.Backward())  # Whatever state is left over shows here.
    run.record_weights(player.root, "at the end")


class _Player:
    def __init__(self, program, run):
        self.program, self.run = program, run
        self.model = Model(program)
        self.model.shard(run)
        self.root = self.model.root
        self.optimizer = torch.optim.SGD(
            self.root.parameters(), 0.05, momentum=0.9, weight_decay=0.1, foreach=program.foreach
        )
        self.kept = []  # For each forward that awaits a backward, each rank's input and loss.
        self.unsynced = False
        self.now = -1

    def act(self, action):
        {
            p.Forward: self.forward,
            p.Evaluate: self.evaluate,
            p.Backward: self.backward,
            p.Raise: self.fail,
            p.Clip: self.clip,
            p.Step: self.step,
            p.ZeroGrad: self.zero_grad,
            p.Toggle: self.toggle,
            p.Save: lambda _: save(self.run, self.root, self.optimizer),
        }[type(action)](action)

    def _outputs(self, detours, **raising):
        """Yield each rank's input and output."""
        for rank in self.run.ranks:
            x = data(rank, self.now).requires_grad_(self.program.anchor == "input")
            y = self.root(x, Route.of(self.program, detours, rank, **raising))
            yield rank, x, y.value if self.root.layer.returns == "object" else y

    def _record(self, what, value):
        self.run.record(f"{what} in action {self.now}", value)

    def forward(self, action):
        self.kept.append({})
        for rank, x, y in self._outputs(action.detours):
            self._record(f"output of rank {rank}", y)
            self.kept[-1][rank] = x, error(y)

    def evaluate(self, action):
        with torch.inference_mode() if action.inference_mode else torch.no_grad():
            for rank, _, y in self._outputs(action.detours):
                self._record(f"output of rank {rank}", y)

    def backward(self, action):
        run = self.run
        if not self.kept:
            self.forward(action)
        which = {"newest": slice(-1, None), "oldest": slice(1), "all": slice(None)}[action.losses]
        forwards = self.kept[which]
        if not action.retain:
            del self.kept[which]
        # One process has all ranks' losses to average. On an engine that is the engine's job.
        share = len(run.ranks) if self.program.reduction == "mean" else 1
        if action.sync == "no_all_reduce":
            run.adapter.set_all_reduce(self.root, False)
        with run.adapter.no_sync(self.root) if action.sync == "off" else contextlib.nullcontext():
            for rank in run.ranks:
                loss = sum(forward[rank][1] for forward in forwards)
                (loss / share).backward(retain_graph=action.retain)
                if (gradient := forwards[0][rank][0].grad) is not None:
                    self._record(f"input gradient of rank {rank}", gradient * share)
        if action.sync == "no_all_reduce":
            run.adapter.set_all_reduce(self.root, True)
        self.unsynced = action.sync != "on"
        if not self.unsynced:
            run.record_gradients(self.root, f"in action {self.now}")

    def fail(self, action):
        layer = action.layer % len(self.program.layers)
        try:
            for *_, y in self._outputs(
                action.detours, raise_in=layer, in_backward=action.in_backward
            ):
                error(y).backward()
        except Planted:
            self.run.adapter.recover(self.root)
        else:
            raise AssertionError("the planted exception was swallowed")
        if action.in_backward:
            self.zero_grad(p.ZeroGrad())

    def clip(self, action):
        self._record(
            "norm", self.run.adapter.clip(self.root.parameters(), 0.5, float(action.order)).double()
        )

    def step(self, action):
        self.kept.clear()  # One process cannot go back through weights that have changed.
        self.optimizer.step()
        self.run.record_weights(self.root, f"in action {self.now}")
        if action.zero_grad:
            self.zero_grad(p.ZeroGrad())

    def zero_grad(self, action):
        self.optimizer.zero_grad(action.set_to_none)
        self.unsynced = self.unsynced and not action.set_to_none

    def toggle(self, action):
        if self.model.weights:
            self.kept.clear()
            owner, name, _ = self.model.weight(action.weight)
            parameter = getattr(owner, name)
            parameter.requires_grad_(not parameter.requires_grad)
