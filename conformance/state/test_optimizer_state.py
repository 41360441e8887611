"""Optimizer state by name, where some ranks own nothing of a parameter."""

import copy
import io
from collections import deque

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fsdp_impl import (
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    load_optim_state_dict,
    optim_state_dict,
    save_checkpoint,
)
from support.state import (
    adamw,
    assert_same,
    backward,
    by_name,
    mesh_of,
    net,
    refusal,
    shard,
    shards,
    train,
)


class OnShards(torch.optim.Optimizer):
    """Works on local tensors, skips empty ones, and has state that torch would mangle."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None:
                continue
            weight, grad = (
                t.to_local() if isinstance(t, DTensor) else t for t in (parameter, parameter.grad)
            )
            if not weight.numel():
                continue
            state = self.state[parameter]
            if not state:
                state.update(count=0, phase="warm", seen={1: (2, 3)}, log=torch.arange(11))
                state["trail"] = [torch.zeros_like(weight, dtype=torch.float32)]
            assert state["phase"] == "warm" and state["log"].dtype == torch.long
            state["count"] += 1
            state["trail"][0].add_(grad.sign())
            weight.sub_(state["trail"][0].double() * 0.01 / state["count"])


class Factored(torch.optim.Optimizer):
    """Keeps second moments by row and by column, as Adafactor does."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state, squares = self.state[parameter], parameter.grad.square()
            for key, dim in (("row_var", 1), ("col_var", 0)):
                total = squares.sum(dim, keepdim=True)
                state[key] = state[key] + total if key in state else total
            scale = (state["row_var"] + 1).sqrt() * state["col_var"].sqrt()
            parameter.sub_(0.01 * parameter.grad / scale)


OPTIMIZERS = {
    "adamw in groups": adamw,
    "amsgrad": lambda m: torch.optim.Adam(m.parameters(), amsgrad=True, foreach=True),
    "fused": lambda m: torch.optim.AdamW(m.parameters(), fused=True),
    "sgd": lambda m: torch.optim.SGD(m.parameters(), lr=0.1),
    "momentum": lambda m: torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9),
    "nadam": lambda m: torch.optim.NAdam(m.parameters()),
    "adagrad": lambda m: torch.optim.Adagrad(m.parameters()),
    "on shards": lambda m: OnShards(m.parameters()),
}


def one_process(make, steps):
    model = net()
    optim = make(model)
    train(model, optim, range(steps))
    return model.state_dict(), by_name(model, optim)


@pytest.fixture(scope="module")
def moved(ranks):
    """Two steps on three ranks, then two more on two from what the first rank read."""

    def first():
        read = {}
        for kind, make in OPTIMIZERS.items():
            model = shard(net())
            optim = make(model)
            train(model, optim, range(2))
            file = io.BytesIO()
            torch.save((full_state_dict(model), optim_state_dict(model, optim)), file)
            read[kind] = file.getvalue()
        return read

    def second(read):
        ends = {}
        for kind, make in OPTIMIZERS.items():
            model = shard(net(seed=1))
            optim = make(model)
            leads = dist.get_rank() == 0
            weights, state = torch.load(io.BytesIO(read[kind])) if leads else (None, None)
            load_full_state_dict(model, weights)
            load_optim_state_dict(model, optim, state)
            train(model, optim, range(2, 4))
            ends[kind] = full_state_dict(model), optim_state_dict(model, optim)
        return ends

    read = ranks(3, first)
    return read, ranks(2, second, read[0])


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_rank_reads_the_state_of_one_process(moved, kind):
    for read in moved[0]:
        assert_same(torch.load(io.BytesIO(read[kind])), one_process(OPTIMIZERS[kind], 2), 1e-12)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_continues_on_another_mesh(moved, kind):
    for ends in moved[1]:
        assert_same(ends[kind], one_process(OPTIMIZERS[kind], 4), 1e-12)


def test_what_a_non_owner_holds_is_ignored(ranks, tmp_path):
    def run():
        model = shard(net())
        optim = adamw(model)
        train(model, optim, range(2))
        expected = optim_state_dict(model, optim)
        if dist.get_rank() == 1:
            optim.state[model.gate.weight]["step"].fill_(99)
            optim.state[model.gate.bias]["left over"] = lambda: None
        if dist.get_rank() == 2:
            del optim.state[model.gate.weight], optim.state[model.b[0].weight]
        assert_same(optim_state_dict(model, optim), expected)
        assert_same(
            optim_state_dict(model, optim, rank0_only=True), {} if dist.get_rank() else expected
        )
        save_checkpoint(tmp_path / "saved", model, optim)
        load_checkpoint(tmp_path / "saved", model, optim)
        assert_same(optim_state_dict(model, optim), expected)
        return optim.state[model.gate.weight]["step"].item()

    assert ranks(3, run) == [2, 2, 2]


def test_owners_that_disagree_are_named_on_every_rank(ranks):
    def run():
        mesh, messages = mesh_of(2, 2), []
        for spoil in (
            lambda optim, p: optim.state[p]["step"].add_(1),
            lambda optim, p: optim.state.pop(p),
            lambda optim, p: optim.state[p]["exp_avg"].to_local()[0, 0].add_(1e-9),
            lambda optim, p: optim.param_groups[0].update(lr=0.5),
        ):
            model = shard(net(), mesh)
            optim = adamw(model)
            train(model, optim, range(1))
            if dist.get_rank() == 3:
                spoil(optim, model.a.weight)
            messages.append(refusal(optim_state_dict, model, optim))
        return messages

    messages = ranks(4, run)
    assert all(each == messages[0] for each in messages)
    step, absent, replica, setting = messages[0]
    assert "'step' in the state of 'a.weight': 1.0 on ranks 0-2; 2.0 on rank 3" in step
    assert "'a.weight'" in absent and "nothing on rank 3" in absent
    assert "'exp_avg' in the state of 'a.weight'" in replica and "on rank 1;" in replica
    assert "'lr'" in setting and "0.5 on rank 3" in setting


def test_reading_before_the_first_step_and_loading_under_pending_gradients_change_nothing(ranks):
    def run(meddle):
        model = shard(net())
        optim = adamw(model)
        if meddle:
            assert optim_state_dict(model, optim)["state"] == {}
            assert not optim.state and all(p.grad is None for p in model.parameters())
        for step in range(3):
            backward(model, step)
            if meddle:
                state, optim = optim_state_dict(model, optim), adamw(model)
                load_optim_state_dict(model, optim, state)
            optim.step()
            optim.zero_grad()
        return shards(model, optim)

    for meddled, left_alone in ranks(2, lambda: (run(True), run(False))):
        assert_same(meddled, left_alone)


def test_state_that_was_read_is_a_copy_and_loading_drops_newer_state(ranks):
    def run():
        model = shard(net())
        optim = adamw(model)
        empty = optim_state_dict(model, optim)
        train(model, optim, range(1))
        state = optim_state_dict(model, optim)
        before = copy.deepcopy(state)
        load_optim_state_dict(model, optim, state)
        train(model, optim, range(1, 2))
        assert_same(state, before)
        load_optim_state_dict(model, optim, empty)
        return len(optim.state)

    assert ranks(2, run) == [0, 0]


def test_factored_state_and_two_optimizers_go_from_one_process_to_ranks_and_back(ranks):
    def make(model):
        matrices = [model.a.weight, model.embed.weight]
        rest = [p for p in model.parameters() if all(p is not q for q in matrices)]
        return [Factored(matrices), torch.optim.Adam(rest)]

    def steps(model, optimizers, numbers):
        for step in numbers:
            backward(model, step)
            for optim in optimizers:
                optim.step()
                optim.zero_grad()

    def run():
        plain = net()
        model, plain_optimizers = shard(copy.deepcopy(plain)), make(plain)
        steps(plain, plain_optimizers, range(2))
        load_full_state_dict(model, plain.state_dict())
        state = optim_state_dict(plain, plain_optimizers)
        for step in (2, 3):
            optimizers = make(model)
            load_optim_state_dict(model, optimizers, state)
            steps(model, optimizers, [step])
            state = optim_state_dict(model, optimizers)
        steps(plain, plain_optimizers, (2, 3))
        assert state["state"]["a.weight"]["row_var"].shape == (5, 1)
        assert_same(state, optim_state_dict(plain, plain_optimizers), 1e-12)
        assert_same(full_state_dict(model), plain.state_dict(), 1e-12)

    ranks(2, run)


def test_state_that_does_not_fit_is_refused_and_changes_nothing(ranks):
    def run():
        unsharded = net()
        early = adamw(unsharded)
        model = shard(unsharded)
        optim = adamw(model)
        train(model, optim, range(1))
        good, before = optim_state_dict(model, optim), shards(model, optim)

        def refused(spoil):
            state = copy.deepcopy(good)
            return refusal(load_optim_state_dict, model, optim, spoil(state) or state)

        sgd = torch.optim.SGD([{"params": g["params"]} for g in optim.param_groups], momentum=0.9)
        other = net()
        assert "'a.bias.exp_avg'" in refused(
            lambda s: s["state"]["a.bias"].update(exp_avg=torch.ones(9))
        )
        assert "'ghost'" in refused(lambda s: s["state"].update(ghost={}))
        assert "'a.bias'" in refused(lambda s: s["param_groups"][1]["params"].remove("a.bias"))
        assert "by name" in refused(lambda _: adamw(other).state_dict())
        assert "another kind" in refused(lambda _: optim_state_dict(model, sgd))
        assert "param_groups" in refused(lambda _: full_state_dict(model))
        assert "step" in refused(lambda s: s["state"]["a.bias"].__delitem__("step"))
        assert "after sharding" in refusal(optim_state_dict, model, early)
        assert_same(shards(model, optim), before)

    ranks(2, run)


def test_a_tensor_subclass_comes_back_from_any_container_of_state():
    from torch.testing._internal.two_tensor import TwoTensor

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    pair = TwoTensor(torch.ones(2), torch.zeros(2))
    optimizer.state[model.bias] = {"list": [pair], "deque": deque([pair], 3)}
    state = optim_state_dict(model, optimizer)["state"]["bias"]
    for (found,) in state.values():
        assert type(found) is TwoTensor and (found.a.sum(), found.b.sum()) == (2, 0)
    assert state["deque"].maxlen == 3
