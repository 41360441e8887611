"""`shard_optimizer`: an optimizer gives one process's bits, or every rank raises."""

import copy
import gc
import inspect
import io
import itertools
import math
import random
import sys
import warnings
from collections import Counter
from functools import partial, wraps

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fsdp_impl import (
    CPUOffloadPolicy,
    FSDPError,
    clip_grad_norm_,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    load_optim_state_dict,
    optim_state_dict,
    save_checkpoint,
    shard_optimizer,
)
from fsdp_impl.optim.owners import assign, waves
from support import wires
from support.checks import Checks
from support.device import host_waits
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    make_mesh,
    on_mesh,
    shard_blocks,
    sharded_twins,
    twins,
)
from support.optimizers import (
    Lamb,
    Model,
    Training,
    assert_one_process,
    in_groups,
    matrices,
    muon_and_adamw,
)
from support.state import assert_same, refusal, shared_folder

check = Checks()
ADAFACTOR = in_groups(torch.optim.Adafactor)


def of_all_ranks(value):
    found = [None] * dist.get_world_size()
    with torch.device("cpu"):
        dist.all_gather_object(found, value)
    return found


def tensors_of(optimizer):
    states = (state for key, state in optimizer.state.items() if isinstance(key, torch.Tensor))
    return [t for state in states for t in state.values() if torch.is_tensor(t) and t.ndim]


def plainly(update, **attributes):
    """An optimizer of all a model's parameters, whose step is `update(self, params)`."""

    class Custom(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            update(self, [param for group in self.param_groups for param in group["params"]])

    def make(model):
        optimizer = Custom([p for p in model.parameters() if p.requires_grad], {"lr": 0.01})
        vars(optimizer).update({name: value(model) for name, value in attributes.items()})
        return [optimizer]

    return make


def our_calls(action):
    """The files of this package that `action` enters, once for each call."""
    files = []

    def note(frame, event, _):
        if event == "call" and (name := frame.f_globals.get("__name__", "")).startswith(
            "fsdp_impl"
        ):
            files.append(name)

    gc.collect()
    sys.setprofile(note)
    action()
    sys.setprofile(None)
    return files


def with_gradients(params):
    return [param for param in params if param.grad is not None]


def assert_by_owners(mesh, make, **options):
    return assert_one_process(mesh, make, per_tensor=True, **options)


@check
def muon_adafactor_and_a_users_own_are_one_process(mesh):
    with wires.using(wire=wires.HostileWire):
        assert_one_process(mesh, muon_and_adamw)
        assert_by_owners(mesh, in_groups(torch.optim.Adafactor, foreach=True), offload=True)
        with wires.using(sizes=wires.sizes_of(LIKE_A_LARGE_MODEL)):
            ours = assert_by_owners(
                mesh, in_groups(Lamb), shard_placement_fn=lambda p: Shard(p.ndim - 1)
            )
    assert wires.outstanding() == 0
    assert ours.optimizers[0].taken == ours.optimizers[0].state["clock"] == 3


@check
def habits_of_users_optimizers_are_kept(mesh):
    def fills_in_gradients(self, params):
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            param.mul_(0.9).sub_(param.grad / (1 + param.grad.norm()))

    def batched_and_clearing(self, params):
        params = with_gradients(params)
        torch._foreach_sub_(params, [param.grad / param.grad.norm() for param in params])
        self.zero_grad()

    def by_identity(self, params):
        for param in with_gradients(self.listed):
            rate = self.rates[param] * len(self.names[id(param)]) * getattr(param, "boost", 1)
            param.sub_(param.grad / param.grad.norm(), alpha=rate)

    def rates(model):
        model.head.weight.boost = 3
        return {param: 0.01 / (1 + index) for index, param in enumerate(model.parameters())}

    assert_by_owners(mesh, plainly(fills_in_gradients))
    ours = assert_by_owners(mesh, plainly(batched_and_clearing))
    ours.backward(0)
    ours.optimizers[0].step()
    assert not with_gradients(ours.model.parameters())
    tables = {
        "listed": lambda model: [param for param in model.parameters() if param.requires_grad],
        "names": lambda model: {id(param): name for name, param in model.named_parameters()},
    }
    assert_by_owners(mesh, plainly(by_identity, rates=rates, **tables))


@check
def state_that_is_made_with_the_optimizer_goes_to_the_owner(mesh):
    class Eager(torch.optim.Adagrad):
        def step(self):
            super().step()

    assert_by_owners(mesh, in_groups(Eager, initial_accumulator_value=0.3))


def clipped(self, params):
    norm = sum(param.grad.square().sum() for param in with_gradients(params)).sqrt()
    for param in with_gradients(params):
        param.sub_(param.grad / norm.clamp(min=1), alpha=self.param_groups[0]["lr"])


def by_position(self, params):
    for index, param in enumerate(params):
        if param.grad is not None:
            param.sub_(param.grad, alpha=0.01 if index < 10 else 0.001)


def descend(self, params):
    for param in with_gradients(params):
        param.sub_(param.grad, alpha=0.01)


def through_the_model(self, params):
    descend(self, self.model.parameters())


def assert_on_every_rank(mesh, make, **options):
    with pytest.warns(UserWarning, match="every rank keeps.*per_tensor=True") as caught:
        training = assert_one_process(mesh, make, **options)
    assert len(caught) == 1
    return training


@check
def an_unknown_optimizer_is_right_whatever_it_couples(mesh):
    def clipped_after_a_warm_up(self, params):
        self.steps += 1
        (clipped if self.steps > 3 else descend)(self, params)

    def skipping_large_gradients(self, params):
        if all(param.grad.abs().max() < 1e3 for param in with_gradients(params)):
            descend(self, params)

    def with_a_spike(model):
        model.head.weight.register_hook(lambda grad: grad * 1e9)
        return plainly(skipping_large_gradients)(model)

    def clipping_first(step):
        @wraps(step)
        def clip_and_step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01, foreach=False)
            step(self)

        return clip_and_step

    class Decorated(torch.optim.SGD):
        step = clipping_first(inspect.unwrap(torch.optim.SGD.step))

    Decorated.step = torch.no_grad()(Decorated.step)
    assert_on_every_rank(mesh, plainly(clipped_after_a_warm_up, steps=lambda _: 0), steps=4)
    for make in (with_a_spike, plainly(by_position), in_groups(Decorated)):
        assert_on_every_rank(mesh, make, steps=1)


@check
def an_unknown_optimizer_may_keep_anything_anywhere(mesh):
    def with_a_closure(model):
        count, special = itertools.count(1), {id(model.first.weight)}

        def update(self, params):
            rate = 0.01 / next(count)
            for param in with_gradients(params):
                param.sub_(param.grad, alpha=rate * (3 if id(param) in special else 1))

        return plainly(update)(model)

    def through_aliases(self, params):
        self.aliases = self.aliases or [param.data for param in params]
        for param, alias in zip(params, self.aliases, strict=True):
            alias.sub_(0 if param.grad is None else param.grad, alpha=0.01)

    by_model = plainly(through_the_model, model=lambda model: model)
    for make in (with_a_closure, by_model, plainly(through_aliases, aliases=lambda _: None)):
        assert_on_every_rank(mesh, make, steps=2)


@check
def what_a_step_writes_to_gradients_is_kept(mesh):
    def momentum_in_gradients(self, params):
        for param in with_gradients(params):
            param.sub_(param.grad, alpha=0.01)
            param.grad = param.grad.mul_(0.5) if param.ndim == 2 else None

    def run(mesh, **options):
        training = Training(mesh, plainly(momentum_in_gradients), **options)
        training.backward(0)
        for _ in range(2):
            training.optimizers[0].step()
        return training.state()

    for options in ({}, {"per_tensor": True}):
        assert_same(run(mesh, **options), run(None))


@check
def only_classes_that_are_known_get_owners(mesh):
    class Renamed(torch.optim.Adafactor):
        def __init__(self, params):
            super().__init__(params, lr=0.1)

    class Stepping(torch.optim.Adafactor):
        def step(self):
            super().step()

    class Collecting(torch.optim.Adafactor):
        def _init_group(self, *args):
            return super()._init_group(*args)

    def hooked(params):
        optimizer = torch.optim.Adafactor(params)
        optimizer.register_step_pre_hook(lambda *_: None)
        return optimizer

    def copies_of_state(cls, **options):
        [optimizer] = Training(mesh, in_groups(cls), **options).train([0]).optimizers
        return len([n for n in of_all_ranks(list(optimizer.state_dict()["state"])) if 0 in n])

    assert [copies_of_state(cls) for cls in (Renamed, Stepping, Collecting, hooked)] == [
        1,
        *[mesh.size()] * 3,
    ]
    assert copies_of_state(Stepping, per_tensor=True) == 1
    assert copies_of_state(torch.optim.Adafactor, per_tensor=False) == mesh.size()


@check
def a_word_that_a_trial_refutes_is_not_taken(mesh):
    def acting_late(self, params):
        self.seen += float(sum(param.grad.abs().sum() for param in with_gradients(params)))
        descend(self, params)

    model, plain = sharded_twins(mesh)
    backward_both(model, plain, mesh=mesh)
    for make in (plainly(clipped), plainly(by_position), plainly(acting_late, seen=lambda _: 0.0)):
        [optimizer] = make(model)
        optimizer.param_groups[0]["lr"] = 0.0  # as in a warm-up
        assert "couples its parameters" in refusal(shard_optimizer, optimizer, per_tensor=True)
        assert not optimizer.param_groups[0]["lr"] and not vars(optimizer).get("seen")
    assert_same_weights(model, plain)
    assert_same_gradients(model, plain)


@check
def a_step_that_goes_by_one_ranks_loss_raises(mesh):
    class Polyak(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None, loss=None):
            if self.defaults["habit"] == "looks ahead":
                self.param_groups[0]["params"][0].data.add_(1)
            if closure:
                loss = closure() if self.defaults["habit"] != "twice" else closure() and closure()
            if self.defaults["habit"] == "reads":
                self.param_groups[0]["params"][0].mul_(float(loss))

    model, plain = sharded_twins(mesh)
    loss = torch.tensor(float(dist.get_rank()))
    for habit in ("looks ahead", "twice", "reads"):
        optimizer = shard_optimizer(Polyak(model.parameters(), {"habit": habit}))
        assert "goes by gradients alone" in refusal(optimizer.step, lambda: loss)
    assert "the same parameters and settings" in refusal(optimizer.step, loss=loss)
    assert_same_weights(model, plain)


@check
def noise_is_the_same_on_all_ranks_that_step_a_tensor(mesh):
    def noisy(self, params):
        for param in params:
            self.state[param]["noise"] = torch.randn_like(param) * (1 + random.random())

    def noise(optimizer):
        optimizer.step()
        return sum(state["noise"].sum().item() for state in optimizer.state.values())

    ours, plain = (Training(where, plainly(noisy)).optimizers[0] for where in (mesh, None))
    found = []
    for optimizer, seed in ((plain, 0), (ours, 0), (ours, 1 + dist.get_rank())):
        torch.manual_seed(seed)
        random.seed(seed)
        found.append([noise(optimizer), noise(optimizer)])
    assert found[0] == found[1] and found[2][0] != found[2][1]
    assert of_all_ranks(found) == [found] * mesh.size()
    torch.manual_seed(0)


class TwoMethods(torch.optim.Optimizer):
    """Its second method keeps an estimate of curvature, as Sophia's does."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def estimate(self):
        for param in with_gradients(self.param_groups[0]["params"]):
            if param in self.state:
                self.state[param]["curvature"].addcmul_(param.grad, param.grad)
            else:
                self.state[param]["curvature"] = param.grad.square()

    @torch.no_grad()
    def step(self):
        for param in with_gradients(self.param_groups[0]["params"]):
            param.sub_(param.grad / (1 + self.state[param]["curvature"].norm()), alpha=0.01)


@check
def a_second_method_sees_all_the_state(mesh):
    def run(mesh, **options):
        training, states = Training(mesh, lambda m: [TwoMethods(m.parameters())], **options), []
        for step in range(2):
            training.backward(2 * step)
            training.optimizers[0].estimate()
            states.append(copy.deepcopy(training.state()))
            training.optimizers[0].step()
            training.model.zero_grad()
        return states, training.state()

    for options in ({}, {"per_tensor": True}):
        assert_same(run(mesh, **options), run(None))


@check
def a_scheduler_reads_and_changes_the_state_of_any_parameter(mesh):
    def run(mesh):
        training = Training(mesh, muon_and_adamw)
        muon, params = training.optimizers[0], matrices(training.model)
        for step in range(2):
            training.train([2 * step])
            norms = [muon.state[param]["momentum_buffer"].norm().item() for param in params]
            muon.param_groups[0]["lr"] = 0.02 / (1 + sum(norms))
            muon.state[params[0]]["momentum_buffer"].mul_(0.5)
            muon.state[params[1]]["momentum_buffer"] = torch.ones_like(params[1])
        training.train([4])
        del muon.state[params[2]]
        for param in muon.state:  # this rank's own, for which it needs no other
            muon.state[param]["momentum_buffer"].neg_()
        return training.train([6]), muon, params

    training, muon, params = run(mesh)
    assert_same(training.state(), run(None)[0].state())
    assert sum(of_all_ranks(len(muon.state))) == len(params)
    alone = muon.step if dist.get_rank() else lambda: muon.state[params[0]]
    assert "rank 0: waits to read the optimizer's state" in refusal(alone)
    for param, state in muon.state.items() if dist.get_rank() == 0 else ():
        state["momentum_buffer"] = torch.zeros_like(param)
    assert "sharded state" in refusal(muon.step)


@check
def a_hook_that_is_added_later_sees_all_the_state(mesh):
    def damp(optimizer, *_):
        total = sum(sorted(s["momentum_buffer"].norm().item() for s in optimizer.state.values()))
        for param in with_gradients(optimizer.param_groups[0]["params"]):
            param.grad.div_(1 + total)

    def run(mesh):
        training = Training(mesh, muon_and_adamw)
        training.optimizers[0].register_step_pre_hook(damp)
        return training.train(range(2)).state()

    assert_same(run(mesh), run(None))


@check
def a_copy_of_a_model_and_its_optimizers_trains_on(mesh):
    ours, plain = (Training(where, muon_and_adamw).train([0]) for where in (mesh, None))
    twin = copy.copy(ours)
    twin.model, twin.optimizers = copy.deepcopy((ours.model, ours.optimizers))
    expected = plain.train([1]).state()
    for each in (twin, ours):
        assert_same(each.train([1]).state(), expected)


@check
def torchs_state_dicts_hold_the_state_of_all_owners(mesh):
    def make(model):  # with fewer parameters than ranks
        return [torch.optim.Adafactor([model.first.weight, model.blocks[1].up.bias])]

    ours, plain = (Training(where, make).train([0]) for where in (mesh, None))
    whole = StateDictOptions(full_state_dict=True)
    found = get_optimizer_state_dict(ours.model, ours.optimizers, options=whole)
    assert_same(found["state"], plain.state()[1]["state"])
    expected = plain.train([2]).state()
    with shared_folder() as folder:
        dcp.save(get_optimizer_state_dict(ours.model, ours.optimizers), checkpoint_id=folder)
        for options in (None, whole):
            resumed = Training(mesh, make)
            state = get_optimizer_state_dict(resumed.model, resumed.optimizers)
            dcp.load(state, checkpoint_id=folder)
            state = found if options else state
            set_optimizer_state_dict(resumed.model, resumed.optimizers, state, options=options)
            resumed.model.load_state_dict(ours.model.state_dict())
            weights, state = resumed.train([2]).state()
            assert_same((weights, state["state"]), (expected[0], expected[1]["state"]))


@check
def an_owner_that_is_out_of_memory_leaves_nobody_waiting(mesh):
    room = [math.inf]

    def allocate(numel, dtype, device):
        if (left := room.pop() - 1) == -1:
            room.append(math.inf)
            raise torch.OutOfMemoryError("no room")
        room.append(left)
        return torch.empty(numel, dtype=dtype, device=device)

    with wires.using(allocate=allocate):
        training = Training(mesh, ADAFACTOR).train([0])
        training.backward(0)
        for allocations in range(7):
            room[0] = allocations if dist.get_rank() == 1 else math.inf
            assert "rank 1: OutOfMemoryError: no room" in refusal(training.optimizers[0].step)
        training.train([1])


@check
def a_step_is_linear_in_parameter_groups(mesh):
    def work(depth):
        model = shard_blocks(Stack(depth), mesh)
        groups = [{"params": [param]} for param in model.parameters()]
        optimizer = shard_optimizer(torch.optim.Adafactor(groups))
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        return len(our_calls(optimizer.step))

    assert work(24) < 4 * work(6)


@check
def a_rollback_to_before_the_first_step_forgets_every_count(mesh):
    class Counting(torch.optim.Optimizer):
        taken = 0

        def step(self):
            self.taken += 1
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                for param in with_gradients(group["params"]):
                    param.data.sub_(param.grad, alpha=0.01 / group["step"] / self.taken**0.5)

        def state_dict(self):
            return {**super().state_dict(), "taken": self.taken}

        def load_state_dict(self, state):
            self.taken = state.get("taken", self.taken)
            super().load_state_dict(state)

    make = in_groups(Counting, defaults={})
    training, expected = Training(mesh, make), Training(None, make).train([0]).state()
    with shared_folder() as folder:
        save_checkpoint(folder / "first", training.model, training.optimizers)
        load_checkpoint(folder / "first", training.train([0]).model, training.optimizers)
    assert_same(training.train([0]).state(), expected)


@check
def what_owners_saved_loads_whichever_way_the_optimizer_runs(mesh):
    class Factored(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for param in with_gradients(self.param_groups[0]["params"]):
                if not (state := self.state[param]):
                    state.update(mean=torch.zeros_like(param), rows=param.square().mean(1), n=0)
                state["n"] += 1
                state["mean"].lerp_(param.grad, 0.5)
                state["rows"].lerp_(param.grad.square().mean(1), 1 / state["n"])
                param.sub_(state["mean"] / (1 + state["rows"][:, None]), alpha=0.1)

    def make(model):
        return [Factored(matrices(model), {})]

    owners = Training(mesh, make, per_tensor=True).train([0])
    expected = Training(None, make).train([0, 2]).state()
    everywhere, by_rank, left_alone = (Training(mesh, make) for _ in range(3))
    left_alone.optimizers = make(left_alone.model)
    with shared_folder() as folder:
        save_checkpoint(folder / "saved", owners.model, owners.optimizers)
        for each in (everywhere, left_alone):
            load_checkpoint(folder / "saved", each.model, each.optimizers)
        load_checkpoint(folder / "saved", by_rank.model)
    own = owners.optimizers[0].state_dict()
    by_rank.optimizers[0].load_state_dict(copy.deepcopy(own))
    for each in (everywhere, by_rank, left_alone):
        assert_same(each.train([2]).state(), expected, 1e-6 * (each is left_alone))
    torch.save(own, file := io.BytesIO())
    first = torch.load(io.BytesIO(of_all_ranks(file.getvalue())[0]))
    for optimizer in (*make(owners.model), *owners.optimizers, *by_rank.optimizers):
        assert "another rank" in refusal(optimizer.load_state_dict, first)


@check
def what_cannot_work_is_refused_and_changes_nothing(mesh):
    model, plain = twins()
    early = Lamb(model.parameters())
    shard_blocks(model, mesh)
    backward_both(model, plain, mesh=mesh)

    def refused(update=None, **attributes):
        return refusal(shard_optimizer, *plainly(update, **attributes)(model))

    assert "closure" in refusal(shard_optimizer, torch.optim.LBFGS(model.parameters()))
    assert "before sharding" in refusal(shard_optimizer, early)
    assert "call it on each" in refusal(shard_optimizer, muon_and_adamw(model))
    assert "True or False" in refusal(shard_optimizer, Lamb(model.parameters()), offload="no")
    assert "True, False or None" in refusal(shard_optimizer, Lamb(model.parameters()), per_tensor=1)
    assert "wraps another as inner" in refused(inner=lambda model: Lamb(model.parameters()))
    assert "sharded tensors in slow" in refused(slow=lambda m: [m.head.weight.detach().clone()])
    assert "eval()" in refused(train=lambda _: print, eval=lambda _: print)
    sharded = shard_optimizer(shard_optimizer(Lamb(model.parameters())))
    assert "already" in refusal(shard_optimizer, sharded, offload=True)
    assert "already" in refusal(shard_optimizer, sharded, per_tensor=True)
    assert_same_weights(model, plain)
    assert len(with_gradients(model.parameters())) == len(list(plain.parameters()))


@check
def schedulers_closures_hooks_scalers_and_new_groups_work(mesh):
    def run(mesh):
        training = Training(mesh, lambda _: [])
        model, seen = training.model, []
        optimizer = Lamb([(n, p) for n, p in model.named_parameters() if p.ndim == 2])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
        optimizer.register_step_post_hook(lambda own, *_: seen.append(own.param_groups[0]["lr"]))
        training.optimizers = [shard_optimizer(optimizer, per_tensor=True) if mesh else optimizer]
        for step in range(2):
            assert optimizer.step(lambda step=step: training.backward(step) or "loss") == "loss"
            scheduler.step()
            model.zero_grad()
        optimizer.add_param_group({"params": [("bias", model.blocks[1].up.bias)]})
        scaler = torch.amp.GradScaler(model.scale.device.type, init_scale=4.0)
        for step in range(2, 5):
            training.backward(step, scaler.scale)
            if step == 3:
                model.head.weight.grad.mul_(float("inf"))  # which one rank alone has a part of
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        weights, state = training.state()
        return weights, state, seen, scaler.get_scale(), optimizer.taken

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*optimizer.step")
        assert_same(ours := run(mesh), run(None))
    assert ours[2:] == ([0.0, 0.005, 0.01, 0.01], 2.0, 4)


@check
def state_is_balanced_and_a_wave_is_no_larger_than_the_largest_tensor(mesh):
    model, plain = sharded_twins(mesh, lambda: Stack(depth=12))
    sizes = []

    class Watched(torch.optim.Muon):
        def step(self):
            sizes.append(sum(param.numel() for param in self.param_groups[0]["params"]))
            super().step()

    optimizer = shard_optimizer(Watched(matrices(model)), per_tensor=True)
    backward_both(model, plain, mesh=mesh)
    sizes.clear()
    optimizer.step()
    held = of_all_ranks(sum(tensor.numel() for tensor in tensors_of(optimizer)))
    largest = max(param.numel() for param in matrices(plain))
    assert sum(held) == sum(param.numel() for param in matrices(plain))
    assert max(held) - min(held) <= largest == max(sizes)
    assert sum(sizes) == held[dist.get_rank()]


@check
def owners_draw_different_noise_and_leave_the_generators_alike(mesh):
    def noisy(self, params):
        for param in params:
            param.copy_(torch.randn_like(param))

    training = Training(mesh, plainly(noisy), partial(Model, depth=4), per_tensor=True)
    training.optimizers[0].step()
    weights = full_state_dict(training.model)
    assert len({weights[f"blocks.{n}.up.weight"].sum().item() for n in range(4)}) == 4
    assert len(set(of_all_ranks(torch.rand(()).item()))) == 1


@check
def ranks_that_differ_or_fail_all_raise(mesh):
    def picky(self, params):
        for param in with_gradients(params):
            if not param.grad.isfinite().all():
                raise ValueError("a bad gradient")
            param.sub_(param.grad, alpha=0.01)

    training = Training(mesh, plainly(picky), per_tensor=True)
    model, [optimizer] = training.model, training.optimizers
    training.backward(0)
    kept = model.head.weight.grad
    model.head.weight.grad = None if dist.get_rank() == 1 else kept
    assert "rank 1: a parameter of shape (1, 7)" in refusal(optimizer.step)
    model.head.weight.grad = kept.mul_(float("nan"))
    assert "ValueError: a bad gradient" in refusal(optimizer.step)
    optimizer.zero_grad()
    out_of_step = optimizer.step if dist.get_rank() else partial(training.backward, 0)
    assert "waits to step Custom" in refusal(out_of_step)


@check
def an_optimizer_that_fails_on_shards_names_the_fix(mesh):
    @torch.library.custom_op("tests::decay", mutates_args=["weight"])
    def decay(table: torch.Tensor, weight: torch.Tensor) -> None:
        weight.mul_(table[0])

    def needs_wholes(self, params):
        for param in params:
            torch.ops.tests.decay(torch.full([2], 0.5), param)

    def own_error(self, params):
        raise ValueError("its own")

    model, _ = sharded_twins(mesh)
    assert "fsdp_impl.shard_optimizer" in refusal(plainly(needs_wholes)(model)[0].step)
    assert_by_owners(mesh, plainly(needs_wholes), steps=1)
    with pytest.raises(ValueError, match="its own"):
        plainly(own_error)(model)[0].step()
    with pytest.raises(RuntimeError, match="negative") as caught:
        Lamb(model.parameters()).step(lambda: torch.zeros(-1))
    assert not isinstance(caught.value, FSDPError)


@check
def state_dict_holds_this_ranks_share_and_takes_one_processs(mesh):
    plain = Training(None, ADAFACTOR).train(range(2))
    ours = Training(mesh, ADAFACTOR)
    load_full_state_dict(ours.model, plain.model.state_dict())
    [optimizer] = ours.optimizers
    optimizer.load_state_dict(copy.deepcopy(plain.optimizers[0].state_dict()))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    files = [torch.load(io.BytesIO(data)) for data in of_all_ranks(file.getvalue())]
    assert len(files[0]["state"]) < len(plain.optimizers[0].state)
    assert "another rank" in refusal(optimizer.load_state_dict, files[0])
    with pytest.raises(ValueError, match="doesn't match the size"):  # as in a plain script
        inspect.unwrap(torch.optim.Optimizer.load_state_dict)(plain.optimizers[0], files[0])
    optimizer.load_state_dict(files[dist.get_rank() - 1])  # together the ranks have it all
    assert_same(ours.train([2]).state(), plain.train([2]).state())


@check
def stock_optimizers_give_on_shards_what_they_give_on_dtensors(mesh):
    kinds = [
        (name, {}) for name in ("ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop")
    ]
    kinds += [("RMSprop", {"centered": True, "momentum": 0.5}), ("Adam", {"amsgrad": True})]
    kinds += [("SGD", {"momentum": 0.9, "nesterov": True}), ("SGD", {}), ("AdamW", {})]
    kinds = [(name, {**options, "foreach": each}) for name, options in kinds for each in (0, 1)]
    if mesh.device_type != "sim":
        kinds += [("AdamW", {"fused": True})]
    training = Training(mesh, lambda _: [])
    training.backward(1)
    params = list(training.model.parameters())
    for name, options in kinds:
        shards = [nn.Parameter(param.to_local().detach().clone()) for param in params]
        ours, theirs = (getattr(torch.optim, name)(each, **options) for each in (params, shards))
        for _ in range(3):
            for param, shard in zip(params, shards, strict=True):
                shard.grad = None if param.grad is None else param.grad.to_local().clone()
            ours.step()
            theirs.step()
        assert len(ours.state) == len(theirs.state)
        for param, shard in zip(params, shards, strict=True):
            assert torch.equal(param.to_local(), shard) and param.to_local().detach().grad is None
            for key, expected in theirs.state.get(shard, {}).items():
                value = ours.state[param][key]
                if key not in ("step", "mu_product", "eta", "mu"):
                    assert isinstance(value, DTensor) and value.placements == param.placements
                    assert value.shape == param.shape
                    value = value.to_local()
                assert type(value) is torch.Tensor and torch.equal(value, expected), (name, key)


@check
def a_stock_optimizer_sees_state_that_the_user_has_changed(mesh):
    def run(mesh):
        training = Training(mesh, in_groups(torch.optim.SGD, momentum=0.9)).train([0])
        [optimizer], model = training.optimizers, training.model

        def meddle():
            state = optimizer.state[model.first.weight]
            assert isinstance(state["momentum_buffer"], DTensor) == bool(mesh)
            state["momentum_buffer"] = state["momentum_buffer"] * 2
            del optimizer.state[model.head.weight]
            training.backward(2)

        optimizer.step(meddle)
        return training.state()

    assert_same(run(mesh), run(None))


test = check.on((3,), slow=[(2, 2)])

RESUMED = {"muon": muon_and_adamw, "own": in_groups(Lamb)}


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.device_only)])
def test_state_resumes_on_another_mesh_and_in_one_process(ranks, tmp_path, offload):
    def first(mesh):
        for name, make in RESUMED.items():
            training = Training(mesh, make, offload=offload, per_tensor=True).train(range(2))
            save_checkpoint(tmp_path / name, training.model, training.optimizers, asynchronous=True)
            state = optim_state_dict(training.model, training.optimizers, rank0_only=True)
            if state:
                torch.save(state, tmp_path / f"{name}.pt")
            training.train([2])
        save_checkpoint(tmp_path / "last", training.model)

    def second(mesh):
        for name, make in RESUMED.items():
            expected = Training(None, make).train(range(4)).state()
            for where, from_file in ((mesh, False), (mesh, True), (None, False)):
                training = Training(where, make, offload=offload, per_tensor=from_file)
                model, optimizers = training.model, training.optimizers
                load_checkpoint(tmp_path / name, model, None if from_file else optimizers)
                if from_file:
                    load_optim_state_dict(model, optimizers, torch.load(tmp_path / f"{name}.pt"))
                optimizers[0].taken = 2  # which no checkpoint holds
                assert_same(training.train(range(2, 4)).state(), expected)

    on_mesh(ranks, (2, 2), first)
    on_mesh(ranks, (3,), second)


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_with_tensor_parallelism_and_parameters_on_several_meshes(ranks, tmp_path, stages):
    def body():
        full = make_mesh((stages, 2, 2), ("stage", "shard", "tp"))
        model, plain = twins(lambda: Stack(depth=2, block=lambda: Block(hidden=12)))
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        for block in model.blocks:
            parallelize_module(block, full["tp"], plan)
        shard_blocks(model, mesh := full["shard"])
        assert len({param.device_mesh for param in model.parameters()}) == 2
        ours, theirs = (torch.optim.Adafactor(each.parameters()) for each in (model, plain))
        for step in range(3):
            backward_both(model, plain, step, mesh=mesh)
            clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            shard_optimizer(ours)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            save_checkpoint(folder := tmp_path / str(full.get_local_rank("stage")), model, ours)
            load_checkpoint(folder, model, ours := shard_optimizer(type(ours)(model.parameters())))
        assert_same_weights(model, plain)
        assert_same(optim_state_dict(model, ours), optim_state_dict(plain, theirs), 1e-10)

    ranks(4 * stages, body, timeout=240)


@pytest.mark.device_only
@pytest.mark.quick
def test_offloaded_state_is_pinned_gives_the_same_bits_and_lowers_the_peak(ranks):
    def run(mesh, make, offload):
        gc.collect()
        before = torch.accelerator.memory_allocated()
        model = partial(Model, depth=24, block=partial(Block, hidden=1024))
        training = Training(mesh, make, model, offload=offload)
        for step in range(2):
            training.model(batch(step, torch.float32)).square().sum().backward()
            clip_grad_norm_(training.model.parameters(), 0.1)
            torch.accelerator.reset_peak_memory_stats()
            # torch 2.11 would put Adam's count of steps on the tests' default device.
            with host_waits() as waits, torch.device("cpu"):
                training.optimizers[0].step()
            peak = torch.accelerator.max_memory_allocated() - before
        held = [getattr(t, "_local_tensor", t) for t in tensors_of(training.optimizers[0])]
        assert all(t.is_cpu == t.is_pinned() == offload for t in held if t.numel())
        assert len(waits) == offload, waits
        return training.state(), peak, sum(tensor.nbytes for tensor in held)

    def body(mesh):
        for make in (in_groups(torch.optim.AdamW), muon_and_adamw):
            (ours, low, nbytes), (usual, high, _) = (run(mesh, make, o) for o in (True, False))
            assert_same(ours, usual)
            print(f"peak {high} -> {low} bytes, with {nbytes} of state")
            assert high - low > 0.8 * nbytes
        training = assert_by_owners(mesh, ADAFACTOR, offload_policy=CPUOffloadPolicy(), steps=2)
        assert all(t.is_cpu for t in tensors_of(training.optimizers[0]))

    on_mesh(ranks, (2,), body)


@pytest.mark.cpu_only  # a default device is a mode, which runs Python for every operation
def test_a_steady_step_of_adamw_runs_none_of_our_python_for_each_parameter(ranks):
    def calls_in_a_step(mesh, depth):
        model, plain = sharded_twins(mesh, lambda: Stack(depth))
        optimizer, called = torch.optim.AdamW(model.parameters(), foreach=True), Counter()
        backward_both(model, plain, mesh=mesh)
        optimizer.step()
        load_optim_state_dict(model, optimizer, optim_state_dict(model, optimizer))
        optimizer.step()

        def note(frame, event, _):
            ours = ("fsdp_impl", "torch.distributed", "torch._tensor")
            if event == "call" and frame.f_globals.get("__name__", "").startswith(ours):
                called[frame.f_code.co_name] += 1

        gc.collect()
        sys.setprofile(note)
        optimizer.step()
        sys.setprofile(None)
        return dict(called)

    [(shallow, deep)] = on_mesh(ranks, (1,), lambda m: [calls_in_a_step(m, n) for n in (1, 3)])
    assert shallow and shallow == deep


@pytest.mark.cpu_only
@pytest.mark.parametrize(("blocks", "hidden"), [(6, 20_001), (1, 160_001)])
def test_adamw_on_the_cpu_has_temporaries_for_a_mebibyte_at_a_time_and_the_same_bits(
    ranks, blocks, hidden
):
    def body():
        model, plain = twins(lambda: Stack(blocks, lambda: Block(hidden=hidden)))
        shard_blocks(model)
        ours, theirs = (torch.optim.AdamW(m.parameters(), foreach=True) for m in (model, plain))
        roots, square_root = [], torch._foreach_sqrt

        def counted(tensors):
            roots.append(sum(tensor.nbytes for tensor in tensors))
            return square_root(tensors)

        for step in range(3):
            model(batch(step)).sum().backward()
            for sharded, whole in zip(model.parameters(), plain.parameters(), strict=True):
                whole.grad = sharded.grad.full_tensor()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch, "_foreach_sqrt", counted if step else square_root)
                ours.step()
            theirs.step()
        assert_same(full_state_dict(model, rank0_only=False), plain.state_dict())
        assert max(roots) <= 1 << 20 < sum(roots) / 10
        assert {state["step"].item() for state in ours.state.values()} == {3}

    ranks(2, body)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("dtype", "options", "uneven_steps", "joined"),
    [
        (torch.float32, {"foreach": True}, False, True),
        (torch.float64, {"amsgrad": True, "maximize": True}, False, True),
        (torch.float32, {"foreach": True}, True, False),
        (torch.float32, {"fused": True}, False, False),
        (torch.bfloat16, {}, False, False),
    ],
)
def test_adam_steps_tiny_vectors_as_one_where_that_gives_the_same_bits(
    ranks, dtype, options, uneven_steps, joined
):
    def body():
        model, _ = sharded_twins(make=lambda: Stack(4, lambda: Block(hidden=51)), dtype=dtype)
        params = list(model.parameters())
        shards = [param.detach().to_local().clone() for param in params]
        ours, theirs = (
            torch.optim.Adam(p, 0.1, weight_decay=0.1, **options) for p in (params, shards)
        )
        module, counts = sys.modules["torch.optim.adam"], []

        def counted(given, *args, adam=module.adam, **kwargs):
            counts.append(len(given))
            return adam(given, *args, **kwargs)

        for step in range(4):
            model.zero_grad()
            route = [0, 2, 3] if uneven_steps and step == 1 else None
            model(batch(step, dtype), route).sum().backward()
            for param, shard in zip(params, shards, strict=True):
                shard.grad = None if param.grad is None else param.grad.to_local().clone()
            counts.clear()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(module, "adam", counted)
                ours.step()
            theirs.step()
        for param, shard in zip(params, shards, strict=True):
            state = {k: v if k == "step" else v.to_local() for k, v in ours.state[param].items()}
            assert_same((param.detach().to_local(), state), (shard, theirs.state[shard]))
        return sum(counts)

    assert ranks(2, body) == [10 + (1 if joined else 18)] * 2


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_compiled_step_is_traced_once_and_is_right(ranks):
    def body(mesh):
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph

        model, plain = sharded_twins(mesh, lambda: Stack(depth=0))
        ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain))
        step, counts = torch.compile(ours.step, backend=backend), []
        for number in range(3):
            backward_both(model, plain, number)
            step()
            theirs.step()
            counts.append(len(graphs))
        assert 0 < counts[1] == counts[2]
        assert_same_weights(model, plain)

    on_mesh(ranks, (2,), body)


def test_owners_and_waves_of_the_worked_example():
    sizes = [2, 4, 9, 2, 4]
    assert (owners := assign(sizes, [0, 0])) == [1, 1, 0, 0, 1]
    assert waves(sizes, owners, 9) == [[2, 1, 4], [0, 3]]
    assert assign([5, 5], [20, 0, 3]) == [1, 2]


@pytest.mark.cpu_only
def test_the_optimizer_of_a_plain_model_is_only_looked_at(ranks):
    def body(mesh):
        model, plain = sharded_twins(mesh)
        ours, theirs = (torch.optim.AdamW(each.parameters()) for each in (model, plain))
        backward_both(model, plain, mesh=mesh)
        ours.step()
        return len(our_calls(theirs.step)), len(our_calls(theirs.zero_grad))

    assert on_mesh(ranks, (1,), body) == [(2, 1)]  # the hook, and a look-up in each wrapper
