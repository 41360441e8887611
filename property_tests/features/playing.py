"""Carry out a combination of features, on one rank or for all ranks in one process."""

import contextlib
import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import fsdp_impl
from fsdp_impl.harness.cases.programs import kit
from property_tests.features import program as p
from property_tests.features.optimizers import COUPLED, OPTIMIZERS

# Each mistake, with part of the error that it must get.
REFUSALS = {
    "a_stream_is_read_after_a_step": "changed while they were being streamed",
    "a_step_comes_before_the_backward": "modified by an inplace operation",
}


def _through_unsharded(model, block, run):
    with fsdp_impl.unsharded(model, writeback=True) if run.mesh else contextlib.nullcontext():
        block.w.mul_(0.5)


def _load_halves(model, block, run):
    with run.adapter.unsharded(model):
        block.load_state_dict({name: value / 2 for name, value in block.state_dict().items()})


# All are exact, so that it does not matter when a block gets its masters.
WRITES = {
    "in_place": lambda model, block, run: block.w.mul_(0.5),
    "through_data": lambda model, block, run: block.w.data.mul_(0.5),
    "to_a_row_of_a_state_dict": lambda model, block, run: block.state_dict()["w"][4].zero_(),
    "batched": lambda model, block, run: torch._foreach_copy_([block.w], [block.w / 2]),
    "through_unsharded": _through_unsharded,
    "by_a_load_inside_unsharded": _load_halves,
}


class Block(nn.Module):
    """It computes in float64 whatever its weights are, so that only their rounding shows."""

    def __init__(self):
        super().__init__()
        self.w, self.bias = kit.weight(kit.WIDTH, kit.WIDTH), kit.weight(kit.WIDTH)
        self.gain = nn.Parameter(torch.tensor(0.3))  # every rank holds a copy

    def forward(self, x):
        return x + self.gain.double() * (x @ self.w.double() / 3 + self.bias.double()).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = kit.weight(1, kit.WIDTH)  # some ranks hold none of it

    def forward(self, x, route):
        for index in route:
            x = self.blocks[index](x)
        return x @ self.head.double().T


def play(program, run):
    player = _Player(program, run)
    for action in (*program.actions, p.Backward(), p.Step()):  # what is left over shows at the end
        player.now += 1
        player.act(action)
    for _, saved in player.saves:
        _wait_for(saved)


def _wait_for(saved):
    if isinstance(saved, dict) and saved["done"] is not None:
        saved["done"].result()


class _Player:
    def __init__(self, program, run):
        self.program, self.run, self.is_plain = program, run, run.mesh is None
        self.frozen, self.now, self.saves = program.frozen, -1, []
        self.build()

    def build(self):
        program, adapter = self.program, self.run.adapter
        self.model = Model().float() if program.masters else Model()
        self.model.blocks[0].requires_grad_(not self.frozen)
        options = {"keep_gathered": program.keep_gathered, "reproducible": program.reproducible}
        if program.masters:
            options["master_dtype"] = torch.float64
            options["mp_policy"] = fsdp_impl.MixedPrecision(reduce_dtype=torch.float64)
        if program.offload:
            options["offload_policy"] = fsdp_impl.CPUOffloadPolicy()
        options |= {"policy": Block, "reshard_after_forward": program.reshard}
        adapter.auto_shard(self.model, mesh=self.run.mesh, **options)
        self.optimizer = OPTIMIZERS[program.optimizer](self.model.parameters())
        if program.shard_optimizer:
            vouches = program.shard_optimizer != "plain" and program.optimizer not in COUPLED
            offload = program.shard_optimizer == "offloaded"
            adapter.shard_optimizer(self.optimizer, offload=offload, per_tensor=vouches or None)

    def act(self, action):
        {
            p.Backward: self.backward,
            p.Raise: self.fail,
            p.Step: self.step,
            p.Evaluate: self.evaluate,
            p.Stream: self.stream,
            p.Save: self.save,
            p.RollBack: self.roll_back,
            p.Write: self.write,
            p.Unfreeze: self.unfreeze,
            p.Mistake: self.make_mistake,
        }[type(action)](action)

    def record(self, what, tensors):
        """In float64, since a block that is unfrozen may get its masters at any time."""
        for name, tensor in tensors:
            value = None if tensor is None else tensor.detach().double()
            self.run.record(f"{what} {name} in action {self.now}", value)

    def output(self, rank, paths):
        draw = random.Random(f"{paths} {rank}")
        route = (0, 1) if paths is None else draw.choices((0, 1), k=draw.randrange(4))
        if not self.is_plain:
            return self.model(kit.data(rank, self.now), route)
        weights = {name: self.as_gathered(param) for name, param in self.model.named_parameters()}
        return torch.func.functional_call(self.model, weights, (kit.data(rank, self.now), route))

    def as_gathered(self, param):
        """For one process: rounded as a rank's weight is, and with a rank's share of the mean."""
        if (weight := param.view_as(param)).requires_grad:
            weight.register_hook(lambda gradient: gradient / self.run.world)
        return weight.float() if self.program.masters else weight

    def backward(self, action):
        adapter, model = self.run.adapter, self.model
        adapter.set_sync(model, action.sync != "off")
        adapter.set_all_reduce(model, action.sync == "on")
        for rank in self.run.ranks:
            terms = [self.penalty()] if action.penalty == "before" else []
            terms.append(kit.error(self.output(rank, action.paths)))
            terms += [self.penalty()] if action.penalty == "after" else []
            sum(terms).backward()
        adapter.set_sync(model, True)
        if action.sync == "on":
            self.record("gradient of", ((name, w.grad) for name, w in model.named_parameters()))

    def penalty(self):
        """Each rank's is the same, and counts once."""
        params = *self.model.parameters(recurse=False), *self.model.blocks[1].parameters()
        return sum(param.square().sum() for param in params) / 100 / len(self.run.ranks)

    def fail(self, action):
        heard = self.is_plain or self.hears_of_an_exception(action.in_backward)
        self.run.record(f"action {self.now} raised", heard)
        self.optimizer.zero_grad()

    def hears_of_an_exception(self, in_backward):
        def run_out(*_):
            if fails:
                raise torch.OutOfMemoryError

        def on_exit(block, args, output):
            if not in_backward:
                run_out()
            output.register_hook(run_out)

        # While all weights stay whole, a forward talks to no other rank, as on FSDP2.
        may_be_solo = not in_backward and (
            self.program.reshard is False or self.program.mesh[-1] == 1
        )
        fails = may_be_solo or self.run.rank == self.run.world - 1
        expected = torch.OutOfMemoryError if fails else fsdp_impl.FSDPError
        try:
            with self.model.blocks[1].register_forward_hook(on_exit):
                kit.error(self.output(self.run.rank, None)).backward()
        except expected:
            return True
        return False

    def step(self, action):
        gradients = [param.grad for param in self.model.parameters() if param.grad is not None]
        if action.clip == "engine" and gradients:
            self.record("clipped", [("norm", self.run.adapter.clip(self.model.parameters(), 0.05))])
        if action.clip == "by_hand":
            norm = sum(gradient.norm().item() ** 2 for gradient in gradients) ** 0.5
            for gradient in gradients:
                gradient.mul_(0.05 / max(norm, 0.05))
        self.optimizer.step()
        self.record("stepped", self.model.named_parameters())
        if action.zero_grad:
            self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, action):
        with self.run.adapter.unsharded(self.model) if action.alone else contextlib.nullcontext():
            ranks = [rank for rank in self.run.ranks if not (action.alone and rank)]
            self.record("output of rank", [(r, self.output(r, action.paths)) for r in ranks])

    def stream(self, action):
        stream = self.run.adapter.stream_weights(self.model, max_bytes=action.max_bytes)
        with contextlib.closing(stream):
            read = []
            if action.how == "beside_a_backward":
                with ThreadPoolExecutor(1) as thread:
                    reading = thread.submit(list, stream)
                    self.backward(p.Backward(paths=self.now))
                read = reading.result()
            elif action.how == "around_a_backward":
                read = [next(stream)]
                self.backward(p.Backward(paths=self.now))
            leaves = action.how == "left_early" and self.run.rank
            read += itertools.islice(stream, self.run.rank if leaves else None)
        self.record("streamed", read)

    def save(self, action):
        model, optimizer, adapter = self.model, self.optimizer, self.run.adapter
        if self.is_plain or action.how == "state_dict":
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        elif action.how == "whole":
            saved = adapter.full_weights(model), adapter.optimizer_state(model, optimizer)
        else:
            path, later = self.run.folder / f"save {len(self.saves)}", action.how == "asynchronous"
            done = fsdp_impl.save_checkpoint(path, model, optimizer, asynchronous=later)
            saved = {"path": path, "done": done}
        self.saves.append((action.how, saved))

    def roll_back(self, action):
        if not self.saves:
            return self.save(p.Save())
        how, saved = self.saves[action.save % len(self.saves)]
        if action.anew:
            self.build()
        model, optimizer, adapter = self.model, self.optimizer, self.run.adapter
        if self.is_plain or how == "state_dict":
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(copy.deepcopy(saved[1]))
        elif how == "whole":
            adapter.load_full_weights(model, saved[0])
            adapter.load_optimizer_state(model, optimizer, saved[1])
        else:
            _wait_for(saved)
            adapter.load(saved["path"], model, optimizer)
        self.record("loaded", model.named_parameters())

    @torch.no_grad()
    def write(self, action):
        WRITES[action.how](self.model, self.model.blocks[action.block], self.run)

    def unfreeze(self, action):
        self.frozen = False
        self.model.blocks[0].requires_grad_()
        if self.is_plain:
            self.model.blocks[0].double()

    def make_mistake(self, action):
        """One process has nothing to refuse, and only takes the step."""
        self.backward(p.Backward())
        refusal = None
        if self.is_plain:
            self.step(p.Step())
            return self.run.record(f"action {self.now} was refused", True)
        if action.name == "a_stream_is_read_after_a_step":
            next(stream := self.run.adapter.stream_weights(self.model, max_bytes=1))
            go_on = lambda: list(stream)  # noqa: E731
        else:
            go_on = kit.error(self.output(self.run.rank, None)).backward
        self.step(p.Step())
        try:
            go_on()
        except RuntimeError as error:
            refusal = str(error)
        self.optimizer.zero_grad()
        as_due = refusal is not None and REFUSALS[action.name] in refusal
        self.run.record(f"action {self.now} was refused", as_due or refusal)
