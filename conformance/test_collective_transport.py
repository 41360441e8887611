"""What the transport of GPUs asks of NCCL: few collectives, no sends, and no split of the world."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl import MixedPrecision, fully_shard, shard_optimizer
from fsdp_impl._torch import distributed as c10d
from fsdp_impl.comm.collective import Collective
from fsdp_impl.comm.team import Team
from fsdp_impl.comm.wire import Wire
from support import wires
from support.device import current_stream
from support.engine import (
    LIKE_A_LARGE_MODEL,
    assert_same_gradients,
    backward_both,
    batch,
    make_mesh,
    meshes,
    on_mesh,
    sharded_twins,
    train_both,
    twins,
)


@pytest.fixture(autouse=True)
def on_the_collective_transport(monkeypatch):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "collective")


class Normalised(torch.optim.Optimizer):
    """It needs each tensor whole."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.sub_(param.grad / param.grad.norm(), alpha=0.05)


def with_owners(params):
    return shard_optimizer(Normalised(params), per_tensor=True)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "options", "training"),
    [
        ((4,), {"reshard_after_forward": 2}, {}),
        ((2, 2), {"reproducible": True}, {}),
        ((3,), {}, {"optimizer": with_owners}),
    ],
    ids=["near copy", "reproducible", "owners"],
)
def test_nothing_is_sent_point_to_point(ranks, shape, options, training):
    def body(mesh):
        wires.use(wire=wires.HostileWire)
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        with wires.recording() as log:
            train_both(*sharded_twins(mesh, **options), **training)
        assert wires.outstanding() == 0
        return {primitive for primitive, _ in log}

    for used in on_mesh(ranks, shape, body):
        assert "all_gather" in used and "exchange" not in used


@meshes
def test_each_call_has_one_tensor_whose_pieces_are_aligned(ranks, shape):
    def body(mesh):
        wires.use_sizes(merge=0)
        policy = MixedPrecision(torch.bfloat16, torch.float32)
        model, _ = sharded_twins(mesh, dtype=torch.float32, mp_policy=policy)
        with wires.recording() as log:
            model(batch(0, torch.float32)).sum().backward()
        return log

    for primitive, sizes in on_mesh(ranks, shape, body)[0]:
        [nbytes] = sizes
        assert nbytes % (16 if primitive == "all_reduce" else 16 * shape[-1]) == 0


def test_small_tensors_of_any_dtypes_are_gathered_as_one(ranks):
    def body():
        forms = (torch.int8, 3), (torch.float32, 64), (torch.float64, 1), (torch.bool, 0)
        expected = [torch.arange(3 * size).to(dtype) for dtype, size in forms]
        wholes = list(map(torch.zeros_like, expected))
        wire = wires.HostileWire(dist.group.WORLD, dist.get_backend())
        for whole, values in zip(wholes, expected, strict=True):
            wire.piece(whole).copy_(wire.piece(values))
        with wires.recording() as log:
            for works in Collective(alone_piece=256).gather(wire, wholes):
                for work in works:
                    work.wait()
        torch.testing.assert_close(wholes, expected, rtol=0, atol=0)
        return log

    assert ranks(3, body)[0] == [("all_gather", [3 * 256, 3 * 16])]


def test_training_under_torchs_debug_wrapper(ranks):
    def body():
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        dist.set_debug_level_from_env()
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        mesh = DeviceMesh.from_group(group := dist.new_group(), ranks.device)
        assert "Wrapper" in type(group._get_backend(torch.device(ranks.device))).__name__
        train_both(*sharded_twins(mesh), optimizer=with_owners)

    ranks(2, body)


def test_the_engines_groups_need_no_rank_outside_them(ranks):
    """`new_group` would split the communicator of a world that is bound to a device."""

    def body():
        mesh = DeviceMesh(ranks.device, [[0, 1], [2, 3]], mesh_dim_names=("replicate", "shard"))
        line = DeviceMesh(ranks.device, [0, 1, 2, 3])
        dist.new_group([0, 4])  # now the ranks do not even have equally many groups
        if dist.get_rank() == 4:
            return
        dist.group.WORLD.bound_device_id = bound = torch.device("cpu", 0)
        dist.distributed_c10d._get_split_source = lambda _: pytest.fail("it would split the world")
        train_both(*sharded_twins(mesh), steps=1, mesh=mesh, optimizer=with_owners)
        model, plain = sharded_twins(line, reshard_after_forward=2)
        model.set_separate_reduce_scatter_group()
        train_both(model, plain, steps=1, mesh=line)
        assert dist.group.WORLD.bound_device_id == bound

    ranks(5, body, timeout=100)


class Registered:
    """Stands in for symmetric memory, which only NCCL has, and notes what the ranks must share."""

    def __init__(self):
        self.made, self.history, self.met = [], [], set()
        c10d.start_symmetric_memory = lambda *_: True
        c10d.symmetric_empty, c10d.rendezvous = self.empty, self.rendezvous
        self.connected, largest = set(), Team.largest
        Team.largest = lambda team, *n: self.connected.update(team.groups) or largest(team, *n)

    def empty(self, numel, dtype, device):
        self.made.append(torch.empty(numel, dtype=dtype, device=device))
        return self.made[-1]

    def number_of(self, tensor):
        addresses = [each.untyped_storage().data_ptr() for each in self.made]
        address = tensor.untyped_storage().data_ptr()
        return addresses.index(address) if address in addresses else None

    def rendezvous(self, tensor, group):
        assert group in self.connected, "NCCL would have no communicator yet"
        assert self.number_of(tensor) is not None
        self.met.add(self.number_of(tensor))

    def wire(self, *args):
        memory = self

        class Spy(Wire):
            def all_gather(self, wholes):
                memory.note("all_gather", wholes)
                return super().all_gather(wholes)

            def reduce_scatter(self, pieces, wholes):
                memory.note("reduce_scatter", [*pieces, *wholes])
                return super().reduce_scatter(pieces, wholes)

        return Spy(*args)

    def note(self, primitive, tensors):
        numbers = [self.number_of(each) for each in tensors]
        assert self.met.issuperset({*numbers} - {None})
        self.history.append((primitive, numbers))


@pytest.mark.quick
@pytest.mark.parametrize("only_sums", [False, True])
def test_symmetric_memory_is_used_alike_by_ranks_on_different_paths(ranks, only_sums):
    def loss(model, index):
        route = None if index < 4 else random.Random(index).choices(range(3), k=3)
        return model(batch(index), route).square().mean()

    def body():
        wires.use(wire=(memory := Registered()).wire)
        model, plain = sharded_twins(reshard_after_forward=True)
        for unit in (*model.blocks, model):
            unit.set_symm_mem_for_comm()
            unit.set_force_sum_reduction_for_comms(only_sums)
            unit.set_modules_to_forward_prefetch(list(model.blocks))  # more than there are slots
        train_both(model, plain, steps=5, loss=loss)
        backward_both(model, plain)
        assert all(memory.number_of(p.grad.to_local()) is None for p in model.parameters())
        return memory.history

    history, others = ranks(2, body)
    assert history == others
    for primitive, numbers in history:
        assert {each is not None for each in numbers} == {primitive == "all_gather" or only_sums}
    assert len({numbers[0] for name, numbers in history[-9:] if name == "all_gather"}) == 2


@pytest.mark.quick
@pytest.mark.parametrize("beside", ["a hook", "neighbours", "a second group", "another setter"])
def test_symmetric_memory_beside_other_options(ranks, beside):
    def body():
        wires.use(wire=(memory := Registered()).wire)
        model, plain = sharded_twins(reshard_after_forward=2 if beside == "neighbours" else True)
        for unit in (*model.blocks, model):
            unit.set_symm_mem_for_comm()
            unit.set_force_sum_reduction_for_comms(True)
            if beside == "a hook":
                unit.set_all_reduce_hook(lambda shards: None)
            elif beside == "another setter":
                unit.set_allocate_memory_from_process_group_for_comm(False)
        model.set_separate_reduce_scatter_group(beside == "a second group")
        train_both(model, plain, steps=2)
        assert all(None not in numbers for _, numbers in memory.history)

    ranks(4, body)


@pytest.mark.device_only
@pytest.mark.quick
def test_two_models_on_two_streams_share_the_symmetric_slots(ranks):
    def body():
        Registered()
        (teacher, _), (student, plain) = sharded_twins(), sharded_twins()
        for unit in (*teacher.blocks, teacher, *student.blocks, student):
            unit.set_symm_mem_for_comm()
        side, x = torch.Stream(), batch(0)
        for _ in range(3):
            side.wait_stream(current_stream())
            with torch.no_grad():
                with side:
                    taught = teacher(x)
                learnt = student(x)
            current_stream().wait_stream(side)
            torch.testing.assert_close([taught, learnt], [plain(x)] * 2)

    ranks(2, body)


@pytest.mark.sim_only
@pytest.mark.quick
def test_collectives_have_the_priority_that_fsdp2_gives_them(ranks):
    def body(mesh):
        found = []
        for shard in fully_shard, fsdp.fully_shard:
            model, _ = twins()
            for unit in *model.blocks, model:
                shard(unit, mesh=mesh)
            for _ in range(2):  # the first also compares the weights of the ranks
                with torch.sim.Activity() as activity:
                    model(batch(0)).sum().backward()
            found.append(set(activity.collectives))
        return found

    ours, theirs = on_mesh(ranks, (2, 2), body)[0]
    assert ours == theirs == {("all_gather", -1), ("reduce_scatter", -1), ("all_reduce", 0)}


@pytest.mark.sim_only
@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [{"reshard_after_forward": 2}, {"reproducible": True}],
    ids=["near copy", "reproducible"],
)
def test_reserved_memory_is_flat_while_the_host_runs_ahead(ranks, options):
    def body():
        wires.use(audit="off")  # its look at an event would let the host catch up
        model, _ = sharded_twins(**options)
        optimizer, inputs, reserved = with_owners(model.parameters()), batch(0), []
        for _ in range(6):
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            reserved.append(torch.accelerator.memory_reserved())
        return reserved

    for reserved in ranks(4, body):
        assert reserved[2] == reserved[-1] > 0


@pytest.mark.sim_only
@pytest.mark.quick
def test_messages_come_from_the_groups_allocator_on_request(ranks):
    def body():
        class Spy(Wire):
            def all_gather(self, wholes):
                seen.extend(map(torch.sim.is_from_group_allocator, wholes))
                return super().all_gather(wholes)

            def reduce_scatter(self, pieces, wholes):
                seen.extend(map(torch.sim.is_from_group_allocator, (*pieces, *wholes)))
                return super().reduce_scatter(pieces, wholes)

        wires.use(wire=Spy)
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, plain = sharded_twins()
        for enable in True, False:
            seen = []
            for unit in *model.blocks, model:
                unit.set_allocate_memory_from_process_group_for_comm(enable)
            train_both(model, plain, steps=2)
            assert set(seen) == {enable}

    ranks(2, body)


@pytest.mark.cpu_only
def test_the_memory_setters_change_nothing_where_the_backend_has_no_such_memory(ranks):
    def body():
        model, plain = sharded_twins(make_mesh((2,)))
        model.set_symm_mem_for_comm()
        model.blocks[0].set_allocate_memory_from_process_group_for_comm(True)
        backward_both(model, plain)
        assert_same_gradients(model, plain)

    ranks(2, body)
