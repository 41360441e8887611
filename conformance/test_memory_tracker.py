"""torch's `FSDPMemTracker` gives true values, and FSDP2's where the engines hold the same."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import fsdp_impl
from fsdp_impl.comm.settings import using
from fsdp_impl.runtime import call
from support import wires
from support.allocations import Allocations
from support.checks import Checks
from support.engine import LIKE_A_LARGE_MODEL, TRANSPORTS, Block, make_mesh

pytestmark = pytest.mark.cpu_only  # on a device, the tracker rounds as CUDA's allocator does
check = Checks()

WIDTH, DEPTH = 64, 3
HALF = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Net(nn.Module):
    def __init__(self, checkpoints=None):
        super().__init__()
        wrap = checkpoint_wrapper if checkpoints == "inside" else lambda block: block
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(wrap(Block(WIDTH, 2 * WIDTH)) for _ in range(DEPTH))
        self.register_buffer("scale", torch.ones(WIDTH))
        self.recomputes = checkpoints == "around"

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return (x * self.scale).sum()


def sharded(shard, mesh, checkpoints=None, sizes=LIKE_A_LARGE_MODEL, frozen=False, **options):
    model = Net(checkpoints)
    model.blocks[1].requires_grad_(not frozen)
    with using(sizes=wires.sizes_of(sizes)) if sizes else nullcontext():
        for module in (*model.blocks, model):
            shard(module, mesh=mesh, **options)
    return model


def tracker_for(*args):
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    return FSDPMemTracker(*args)


def by_name(snapshot):
    (kinds,) = snapshot.values()
    return {getattr(kind, "value", kind): nbytes for kind, nbytes in kinds.items()}


def now(tracker, which="current"):
    return by_name(tracker.get_tracker_snapshot(which))


def snapshots(tracker):
    """For each module's name and each moment, what was held then."""
    return {
        stats.mod_fqn: {at.value: list(map(by_name, each)) for at, each in stats.snapshots.items()}
        for stats in tracker.memory_tracking.values()
    }


def track_two_steps(model):
    """The tracker's own example. Returns it, and what it counted after each part of a step."""
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(5, WIDTH)
    tracker, found = tracker_for(model, optimizer), []
    tracker.track_inputs((x,))
    with tracker:
        for _ in range(2):
            tracker.reset_mod_stats()
            optimizer.zero_grad()
            loss = model(x)
            found.append(now(tracker))
            loss.backward()
            found.append(now(tracker))
            optimizer.step()
            found.append(now(tracker))
    return tracker, found


def assert_agrees_with_fsdp2(mesh, **options):
    theirs, expected = track_two_steps(sharded(fsdp.fully_shard, mesh, **options))
    ours, found = track_two_steps(sharded(fsdp_impl.fully_shard, mesh, **options))
    for one, other in zip(found, expected, strict=True):
        for kind in "Sharded Param", "Sharded Grad", "OptState", "Buffer", "Inputs", "Activation":
            assert one[kind] == other[kind], (kind, one, other, options)
    for after_backward in found[1::3]:
        for kind in "Unsharded Param", "Unsharded Grad", "All Gather", "Reduce Scatter", "Temp":
            assert after_backward[kind] == 0, (kind, after_backward, options)
    assert {name: set(each) for name, each in snapshots(ours).items()} == {
        name: set(each) for name, each in snapshots(theirs).items()
    }
    return ours


VARIANTS = [
    {},
    {"sizes": None, "frozen": True},
    {"checkpoints": "inside", "mp_policy": HALF},
    {"checkpoints": "around", "reshard_after_forward": True},
]


@check
def it_counts_what_it_does_on_fsdp2(mesh):
    for options in VARIANTS:
        assert_agrees_with_fsdp2(mesh, **options)


def test_it_estimates_a_large_job_on_fake_tensors(ranks):
    def body():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        mesh = make_mesh((8,))
        with FakeTensorMode():
            assert_agrees_with_fsdp2(mesh, **VARIANTS[2])
            fsdp_impl.install()
            tracker, _ = track_two_steps(sharded(fsdp.fully_shard, mesh, **VARIANTS[2]))
        tracker.display_snapshot("peak")
        tracker.display_modulewise_snapshots(depth=3, units="MiB")
        real, _ = track_two_steps(sharded(fsdp.fully_shard, mesh, **VARIANTS[2]))
        assert now(tracker, "peak") == now(real, "peak")

    ranks(1, body)


@check
def its_peak_is_that_of_all_live_storage(mesh):
    def step():
        model(x).backward()
        optimizer.step()

    for transport, options in zip(TRANSPORTS * 2, VARIANTS, strict=True):
        os.environ["FSDP_IMPL_TRANSPORT"] = transport
        model, x = sharded(fsdp_impl.fully_shard, mesh, **options), torch.ones(5, WIDTH)
        twin = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        with Allocations() as allocations:
            step()
        model, optimizer = twin, torch.optim.SGD(twin.parameters(), momentum=0.9)
        tracker = tracker_for(model, optimizer)
        tracker.track_inputs((x,))
        with tracker:
            before = now(tracker)["Total"]
            step()
        assert now(tracker, "peak")["Total"] - before == allocations.peak, options
    del os.environ["FSDP_IMPL_TRANSPORT"]


@check
def a_unit_shows_its_weights_and_gradients_while_it_has_them(mesh):
    model = sharded(fsdp_impl.fully_shard, mesh, reshard_after_forward=True)
    tracker, _ = track_two_steps(model)
    root, block = (
        4 * sum(p.numel() for p in m.parameters()) for m in (model.first, model.blocks[1])
    )
    at = {moment: each for moment, (each,) in snapshots(tracker)["FSDPNet.blocks.1"].items()}
    moments = "Before Pre-Forward", "After Pre-Forward", "Before Post-Forward", "After Post-Forward"
    assert [at[each]["Unsharded Param"] - root for each in moments] == [0, block, block, 0]
    assert at["After Pre-Forward"]["All Gather"] == block  # the next one's
    assert at["Before Post-Backward"]["Unsharded Grad"] >= block
    assert at["After Post-Backward"]["Reduce Scatter"] > 0
    assert at["After Post-Backward"]["Sharded Grad"] >= block // mesh.size(-1)  # the last one's
    assert at["Peak Backward"]["Unsharded Param"] >= block
    assert at["Peak Forward"]["Total"] >= at["Before Post-Forward"]["Total"]


@check
def tensor_parallel_weights_are_freed_as_the_backward_goes(_):
    mesh = make_mesh((dist.get_world_size(), 1), ("dp", "tp"))
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6)))
    with using(sizes=wires.sizes_of(LIKE_A_LARGE_MODEL)):
        for layer in model:
            parallelize_module(layer, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
            fsdp_impl.fully_shard(layer, mesh=mesh["dp"], reshard_after_forward=False)
        fsdp_impl.fully_shard(model, mesh=mesh["dp"])
    with tracker_for(model) as tracker:
        model(torch.ones(5, WIDTH)).sum().backward()
    (at_the_end,) = snapshots(tracker)["FSDPSequential.0"]["After Post-Backward"]
    assert at_the_end["Unsharded Param"] <= 4 * WIDTH**2, at_the_end


@check
def it_counts_what_was_held_before_it_began(mesh):
    model = sharded(fsdp_impl.fully_shard, mesh, reshard_after_forward=False)
    whole = 4 * sum(param.numel() for param in model.parameters())
    model.set_reshard_after_backward(False)
    with model.no_sync():
        model(torch.ones(5, WIDTH)).backward()
    with tracker_for(model) as tracker:
        held = now(tracker)
    assert (held["Unsharded Param"], held["Unsharded Grad"]) == (whole, whole)


@check
def it_leaves_nothing_behind_even_after_an_error(mesh):
    model, x = sharded(fsdp_impl.fully_shard, mesh), torch.ones(5, WIDTH)
    tracker = tracker_for(model)
    names = set(vars(tracker))
    with pytest.raises(NotImplementedError, match="multiple iterative calls"), tracker:
        loss = model(x)
        model(x)
    before = snapshots(tracker)
    loss.backward()
    assert snapshots(tracker) == before and not call.watched
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert not hasattr(model._get_fsdp_state()._fsdp_param_group, "fsdp_params")
    assert not any(map(callable, (vars(tracker)[name] for name in set(vars(tracker)) - names)))


test_check = check.on((2,), slow=[(4,)])
