"""Sharded stages in every one of torch's pipeline schedules."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules
from torch.utils.checkpoint import checkpoint

from fsdp_impl import fully_shard
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    assert_same_gradients,
    batch,
    make_mesh,
    sgd,
    twins,
)

pytestmark = pytest.mark.cpu_only  # ranks that share a card cannot send activations over gloo

SCHEDULES = [name for name in pipelining.__all__ if name.startswith("Schedule")]
V_SHAPED = ("ScheduleZBVZeroBubble", "ScheduleDualPipeV")
if torch.__version__ < "2.13":  # there a rank sends to itself in these, which gloo refuses
    SCHEDULES = [name for name in SCHEDULES if name not in V_SHAPED]
SPLITTING = "ScheduleInterleavedZeroBubble"  # computes the weights' gradients after the inputs'
MICROBATCHES = 4


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.scale = nn.Parameter(torch.rand(7))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)) * self.scale


class Awkward(Stage):
    """A unit that runs twice, a checkpoint, and frozen, unused and unsharded parameters."""

    def __init__(self):
        super().__init__()
        self.blocks[1].up.requires_grad_(False)
        self.unused, self.ignored = nn.Linear(2, 2), nn.Parameter(torch.rand(7))

    def forward(self, x):
        x = checkpoint(self.blocks[0], x, use_reentrant=False) * self.scale + self.ignored
        return self.blocks[1](self.blocks[1](x)) * self.scale


def stages_of(name, place):
    if issubclass(getattr(pipelining, name), schedules.PipelineScheduleSingle):
        return [place]
    return [place, 3 - place] if name in V_SHAPED else [place, place + 2]


def run(mesh, name, reshard, make=Stage, loss=lambda model: nn.functional.mse_loss):
    (place, replica), replicas = mesh.get_coordinate(), mesh["data"].size()
    own = stages_of(name, place)
    count = 2 * len(own)
    model, plain = twins(lambda: nn.Sequential(*(make() for _ in range(count))))
    stages = []
    for index in own:
        ignored = {p for n, p in model[index].named_parameters() if n == "ignored"}
        for module in (*model[index].blocks, model[index]):
            fully_shard(
                module, mesh=mesh["data"], reshard_after_forward=reshard, ignored_params=ignored
            )
        group, device = mesh["pipeline"].get_group(), torch.device("cpu")
        stages.append(pipelining.PipelineStage(model[index], index, count, device, group=group))
    given = stages if len(own) > 1 else stages[0]
    runner = getattr(pipelining, name)(given, MICROBATCHES, loss_fn=loss(model))
    optimizers = [sgd(each.parameters()) for each in (model, plain)]
    for step in range(2):
        model.zero_grad(), plain.zero_grad()
        inputs = [batch(replicas * step + replica)] * (0 in own)
        runner.step(*inputs, target=batch(9) if count - 1 in own else None)
        for other in range(replicas):
            (loss(plain)(plain(batch(replicas * step + other)), batch(9)) / replicas).backward()
        for index in range(count):
            if hasattr(model[index], "ignored") and index in own:
                grad = model[index].ignored.grad
                torch.distributed.all_reduce(grad.div_(replicas), group=mesh["data"].get_group())
            if index in own:
                assert_same_gradients(model[index], plain[index])
        for optimizer in optimizers:
            optimizer.step()


def on_two_replicas(ranks, body):
    ranks(4, lambda: body(make_mesh((2, 2), ("pipeline", "data"))), timeout=240)


def test_every_schedule_with_either_resharding(ranks):
    def body(mesh):
        for name, reshard in itertools.product(SCHEDULES, (True, False)):
            try:
                run(mesh, name, reshard)
            except AssertionError as error:
                raise AssertionError(f"{name}, reshard_after_forward={reshard}") from error

    assert SPLITTING in SCHEDULES
    on_two_replicas(ranks, body)


def test_a_split_backward_of_awkward_stages(ranks):
    def reading_a_weight(model):
        return lambda output, target: (output * model[-1].scale - target).square().mean()

    def body(mesh):
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        for reshard in (True, False, None):
            run(mesh, SPLITTING, reshard, Awkward)
            run(mesh, SPLITTING, reshard, loss=reading_a_weight)

    on_two_replicas(ranks, body)


@pytest.mark.slow
def test_stages_that_span_hosts(ranks):
    def body():
        wires.use(host_of=lambda rank: rank // 2)
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        mesh = make_mesh((2, 4), ("pipeline", "data"))
        for name, reshard in itertools.product(("Schedule1F1B", SPLITTING), (True, False)):
            run(mesh, name, reshard, Awkward)

    ranks(8, body, timeout=240)


@pytest.mark.slow
def test_a_split_backward_computes_nothing_twice_and_reduces_once(ranks):
    def body(mesh):
        counts = {}
        for name in (SPLITTING, "ScheduleInterleaved1F1B"):
            run(mesh, name, False)  # or torch's first inference of shapes would be counted
            with torch.profiler.profile() as profile:
                run(mesh, name, False)
            events = [event.name for event in profile.events()]
            reductions = sum(each.startswith("fsdp_impl::reduce") for each in events)
            counts[name] = events.count("aten::mm"), reductions
        assert len(set(counts.values())) == 1 and all(counts[SPLITTING]), counts

    on_two_replicas(ranks, body)
