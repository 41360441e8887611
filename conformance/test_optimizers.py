"""`shard_optimizer`: any optimizer gives one process's bits, or is refused."""

import copy
import gc
import io
import sys
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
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
from support.state import assert_same, refusal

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


def with_gradients(params):
    return [param for param in params if param.grad is not None]


def assert_by_owners(mesh, make, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*every rank keeps")
        return assert_one_process(mesh, make, **options)


@check
def muon_adafactor_and_a_users_own_are_one_process(mesh):
    with wires.using(wire=wires.HostileWire):
        assert_by_owners(mesh, muon_and_adamw)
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


@check
def coupled_optimizers_are_right_and_warn_of_their_memory(mesh):
    def clipped(self, params):
        norm = sum(param.grad.square().sum() for param in with_gradients(params)).sqrt()
        for param in with_gradients(params):
            param.sub_(param.grad / norm.clamp(min=1), alpha=self.param_groups[0]["lr"])

    def by_position(self, params):
        for index, param in enumerate(params):
            if param.grad is not None:
                param.sub_(param.grad, alpha=0.01 if index < 10 else 0.001)

    def acting_late(self, params):
        self.seen += float(sum(param.grad.abs().sum() for param in with_gradients(params)))
        self.steps += 1
        for param in with_gradients(params):
            param.sub_(param.grad, alpha=0.001 if self.steps < 4 else 1 / self.seen)

    late = plainly(acting_late, seen=lambda _: 0.0, steps=lambda _: 0)
    for make in (plainly(clipped), plainly(by_position), late):
        with pytest.warns(UserWarning, match="couples its parameters"):
            assert_one_process(mesh, make, steps=4 if make is late else 2)
    [warming_up] = plainly(clipped)(sharded_twins(mesh)[0])
    warming_up.param_groups[0]["lr"] = 0.0
    with pytest.warns(UserWarning, match="couples its parameters"):
        shard_optimizer(warming_up)


@check
def what_cannot_work_is_refused_and_changes_nothing(mesh):
    model, plain = twins()
    early = Lamb(model.parameters())
    shard_blocks(model, mesh)
    backward_both(model, plain, mesh=mesh)

    def through_the_model(self, params):
        for param in with_gradients(self.model.parameters()):
            param.sub_(param.grad)

    def refused(update=None, **attributes):
        return refusal(shard_optimizer, *plainly(update, **attributes)(model))

    assert "closure" in refusal(shard_optimizer, torch.optim.LBFGS(model.parameters()))
    assert "before sharding" in refusal(shard_optimizer, early)
    assert "call it on each" in refusal(shard_optimizer, muon_and_adamw(model))
    assert "True or False" in refusal(shard_optimizer, Lamb(model.parameters()), offload="no")
    assert "does not update" in refused(through_the_model, model=lambda model: model)
    assert "wraps another as inner" in refused(inner=lambda model: Lamb(model.parameters()))
    assert "sharded tensors in slow" in refused(slow=lambda m: [m.head.weight.detach().clone()])
    assert "eval()" in refused(train=lambda _: print, eval=lambda _: print)
    sharded = shard_optimizer(shard_optimizer(Lamb(model.parameters())))
    assert "already" in refusal(shard_optimizer, sharded, offload=True)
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
        training.optimizers = [shard_optimizer(optimizer) if mesh else optimizer]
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

    optimizer = shard_optimizer(Watched(matrices(model)))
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

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*every rank keeps")
        training = Training(mesh, plainly(noisy), partial(Model, depth=4))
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

    training = Training(mesh, plainly(picky))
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
    assert "another rank" in refusal(optimizer.load_state_dict, files[dist.get_rank() - 1])
    optimizer.load_state_dict(files[dist.get_rank()])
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
            training = Training(mesh, make, offload=offload).train(range(2))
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
                training = Training(where, make, offload=offload)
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
def test_adamw_on_the_cpu_has_temporaries_for_a_few_shards_at_a_time_and_the_same_bits(ranks):
    def body():
        model, plain = twins(lambda: Stack(6, lambda: Block(hidden=20_001)))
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


@pytest.mark.cpu_only
def test_the_optimizer_of_a_plain_model_is_only_looked_at(ranks):
    def body(mesh):
        model, plain = sharded_twins(mesh)
        ours, theirs = (torch.optim.AdamW(each.parameters()) for each in (model, plain))
        backward_both(model, plain, mesh=mesh)
        ours.step()
        return len(our_calls(theirs.step)), len(our_calls(theirs.zero_grad))

    assert on_mesh(ranks, (1,), body) == [(2, 1)]  # the hook, and a look-up in each wrapper
