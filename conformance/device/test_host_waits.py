"""A training step leaves the host free to run ahead of the device, or to be captured."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from fsdp_impl import (
    FSDPError,
    MixedPrecision,
    auto_shard,
    clip_grad_norm_,
    data_parallel,
    save_checkpoint,
)
from support import wires
from support.device import current_stream, host_waits
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    Stack,
    assert_same_weights,
    batch,
    make_mesh,
    shard_blocks,
    sharded_twins,
    twins,
)

pytestmark = [pytest.mark.device_only, pytest.mark.quick]

STEPS = 9  # weights are audited in steps 1, 2, 4 and 8


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up", "down"]))


def on_a_grid(model):
    return shard_blocks(model, make_mesh((2, 2) if dist.get_world_size() == 4 else (1, 1)))


def on_two_hosts(model):
    wires.use(host_of=lambda rank: rank // 2)
    other = shard_blocks(Stack())  # a job waits once, while the tier's two groups connect
    with other.no_sync():
        other(batch(0, torch.float32)).sum().backward()
    return shard_blocks(model)


JOBS = {
    "hosts": lambda: on_two_hosts(Stack()),
    "left whole": lambda: shard_blocks(Stack(), reshard_after_forward=False),
    "plain": lambda: shard_blocks(Stack()),
    "hsdp": lambda: on_a_grid(Stack()),
    "bf16": lambda: shard_blocks(Stack(), mp_policy=MixedPrecision(torch.bfloat16)),
    "fp16": lambda: shard_blocks(Stack(), mp_policy=MixedPrecision(torch.float16)),
    "checkpointed": lambda: shard_blocks(Stack(block=Checkpointed)),
    "reproducible": lambda: shard_blocks(Stack(), reproducible=True),
    "lora": lambda: auto_shard(with_lora(Stack()), policy=Block),
    "data_parallel": lambda: data_parallel(Stack(), make_mesh((dist.get_world_size(),))),
}


def step(model, optimizer, x):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            model(x).float().square().mean().backward()
    model(x).float().square().mean().backward()
    clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("job", JOBS)
def test_no_step_makes_the_host_wait(ranks, job):
    if job == "lora":
        pytest.importorskip("peft")

    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, x = JOBS[job](), batch(dist.get_rank(), torch.float32)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        with host_waits() as waits:
            for _ in range(STEPS):
                step(model, optimizer, x)
        with host_waits() as control:
            x.sum().item()
        assert (waits, len(control)) == ([], 1)

    four = 4 if ranks.native(4) == 4 else 1  # one rank serves where there are not four cards
    ranks(four if job in ("hsdp", "hosts") else ranks.native(2), body)


@pytest.mark.sim_only
@pytest.mark.parametrize("job", ["plain", "bf16", "checkpointed", "lora"])
def test_a_static_step_reads_nothing_back_and_sends_no_control_message(ranks, job):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, x = JOBS[job](), batch(dist.get_rank(), torch.float32)
        model.set_static_graph()
        optimizer, wires.channel_of(model).exchange = torch.optim.SGD(model.parameters()), None
        step(model, optimizer, x)
        x.sum().item()
        step(model, optimizer, x)  # it learns how the first one's audit ended
        with torch.sim.Activity() as activity:
            for _ in range(STEPS):
                step(model, optimizer, x)
        assert (activity.waits, activity.read_backs) == ([], [])

    ranks(2, body)


def captured(work):
    """Returns what runs `work` again. The simulated device refuses the same, but cannot replay."""
    if torch.get_default_device().type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        graph.replay()  # capturing runs nothing
        return graph.replay
    with torch.sim.capture():
        work()
    return work


@pytest.mark.parametrize("warm_up", [1, 3])
def test_a_static_step_can_be_captured_and_replayed(ranks, warm_up):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, plain = sharded_twins()
        model.set_static_graph()
        world, rank, x = dist.get_world_size(), dist.get_rank(), batch(0)
        optimizer, reference = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, plain))

        def work():
            model(x).square().mean().backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        for number in range(warm_up + 4):
            x.copy_(batch(number * world + rank))
            if number < warm_up:  # on a side stream, as torch's recipe has it
                (side := torch.Stream()).wait_stream(current_stream())
                with side:
                    work()
                current_stream().wait_stream(side)
            elif number == warm_up:
                replay = captured(work)
            else:
                replay()
            for each in range(world):
                (plain(batch(number * world + each)).square().mean() / world).backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            reference.step()
            reference.zero_grad()
        assert_same_weights(model, plain)

    ranks(ranks.native(2), body)


class Clamping(Block):
    writes = True

    def forward(self, x):
        if self.writes:
            self.up.weight.data[0] = dist.get_rank()  # only the first rank owns that row
        return super().forward(x)


@pytest.mark.parametrize("static", [False, True])
def test_a_write_through_data_is_still_found_within_a_few_steps(ranks, static):
    def body():
        model, _ = sharded_twins(make=lambda: Stack(block=Clamping))
        model.set_static_graph(static)
        with pytest.raises(FSDPError, match=r"wrote to blocks\.0\.up\.weight"):
            for _ in range(2):
                model(batch(0)).sum().backward()
                batch(0).sum().item()  # as logging a loss does

    ranks(2, body)


def test_a_write_in_the_last_forward_is_found_before_the_weights_are_saved(ranks, tmp_path):
    def body():
        model, _ = twins(lambda: Stack(block=Clamping))
        shard_blocks(model)(batch(0))
        with pytest.raises(FSDPError, match=r"wrote to blocks\.0\.up\.weight"):
            save_checkpoint(tmp_path / "saved", model)

    ranks(2, body)
    assert not (tmp_path / "saved").exists()
