"""The live report: its figures are true, and it names a planted straggler and a slow link."""

import json
import logging
import os
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdp_impl
from fsdp_impl import FSDPError, step_stats
from fsdp_impl.harness import cli
from fsdp_impl.harness.ranks import run_ranks
from support import hosts, scripts, wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    TRANSPORTS,
    WIDTH,
    Block,
    Stack,
    assert_same_weights,
    batch,
    make_mesh,
    sgd,
    shard_blocks,
    sharded_twins,
    squared,
    train_both,
)

pytestmark = pytest.mark.cpu_only  # conformance/device has those of a device


def report_every(steps):
    """Returns a list that gets the lines."""
    fsdp_impl.install(report_every=steps)
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fsdp_impl").addHandler(handler)
    return lines


def train(model, steps, x=None, before=lambda step: None):
    optimizer = sgd(model.parameters())
    for step in range(steps):
        before(step)
        model(batch(step, torch.float32) if x is None else x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_the_figures_are_those_of_the_last_step(ranks):
    def in_pairs(rank):
        return rank // 2

    def body():
        wires.use(host_of=in_pairs)
        fsdp_impl.install(report_every=100)
        for transport in TRANSPORTS:
            os.environ["FSDP_IMPL_TRANSPORT"] = transport
            for mesh, options in ((4,), {"keep_gathered": 1 << 30}), ((2, 2), {}):
                model = shard_blocks(Stack().double(), make_mesh(mesh), **options)
                assert step_stats(model) is None
                halves = [[*model.parameters()][at::2] for at in (0, 1)]
                optimizers = list(map(sgd, halves))
                for step in (1, 2):
                    with wires.crossing(in_pairs) as across, wires.crossing(int) as sent:
                        losses = [squared(model, index) for index in range(step)]
                        sum(losses[1:], losses[0] * 0).backward(retain_graph=True)
                        losses[0].backward()
                        with torch.no_grad():
                            model(batch(0))
                        for optimizer in optimizers:
                            optimizer.step(), optimizer.zero_grad()
                    stats = step_stats(nn.Sequential(model))
                    assert stats.step == step
                    assert stats.loss == pytest.approx(sum(losses).item())
                    assert stats.inputs_per_second * stats.seconds == pytest.approx(
                        step * 4 * WIDTH
                    )
                    assert 0 < stats.waiting_seconds < stats.seconds
                    ours = stats.bytes_across_hosts, stats.bytes_within_hosts
                    # Which rank of a ring sends to the next host is the backend's choice.
                    sums = torch.tensor([*ours, sum(across), sum(sent) - sum(across)]).double()
                    dist.all_reduce(sums)
                    assert sums.min() > 0 and torch.allclose(sums[:2], sums[2:], rtol=0, atol=4)

    ranks(4, body)


def test_one_rank_may_ask_with_no_option_and_training_is_the_same(ranks):
    def body():
        model, plain = sharded_twins()
        with pytest.raises(FSDPError, match="step_stats takes a model"):
            step_stats(plain)
        with pytest.raises(FSDPError, match="report_every must be"):
            fsdp_impl.install(report_every=0)
        if dist.get_rank() == 1:
            assert step_stats(model) is None
        else:
            torch.ones(1 << 29 if dist.get_rank() else 1, dtype=torch.uint8)
        train_both(model, plain, steps=4)
        assert_same_weights(model, plain)
        return step_stats(model) if dist.get_rank() == 1 else None

    stats = ranks(3, body)[1]
    assert stats.step == 4 and stats.slowest_rank in range(3) and stats.slowest_by >= 0
    assert 1 << 29 < stats.peak_bytes < 1 << 31, "it is the largest of any rank"


@pytest.mark.parametrize("where", [pytest.param("the loader", marks=pytest.mark.slow), "a layer"])
def test_it_names_a_planted_straggler(ranks, where):
    def body():
        def dawdle(*_):
            time.sleep(0.4 * (dist.get_rank() == 2))

        wires.use(host_of=lambda rank: f"node{rank}")
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        lines, model = report_every(4), shard_blocks(Stack())
        if where == "a layer":
            model.blocks[1].register_forward_hook(dawdle)
        train(model, 4, before=(lambda _: None) if where == "a layer" else dawdle)
        return lines[1:], step_stats(model).slowest_rank

    (lines, slowest), *others = ranks(3, body)
    assert others == [([], 2)] * 2 and slowest == 2
    assert re.fullmatch(
        r"Stack, step 4: [\d,.]+ ms, [\d,]+ inputs/s, peak [\d.]+ [MG]iB, waiting \d+%, sent 0 B "
        r"within hosts and [\d.]+ KiB across; slowest is rank 2 on node2, by [\d,.]+ ms\.\n"
        r"  Rank 2 on node2 holds the others up\. .*",
        "|".join(lines),
    )


@pytest.mark.slow
def test_ranks_that_are_slow_in_turn_are_not_blamed(ranks):
    def body():
        lines, model = report_every(6), shard_blocks(Stack())
        train(model, 6, before=lambda step: time.sleep(0.4 * (step % 3 == dist.get_rank())))
        return lines

    assert "The ranks are slow in turn" in ranks(3, body)[0][-1]


def test_it_names_a_shaped_link_and_its_hint_helps(tmp_path):
    if reason := hosts.why_not():
        pytest.skip(f"LEFT OUT: {reason}")

    def body(made):
        made[rank := int(os.environ["RANK"])].enter()
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        lines, found = report_every(3), []
        for keep in None, "auto":
            model = Stack(block=lambda: Block(hidden=5000))
            train(shard_blocks(model, reshard_after_forward=True, keep_gathered=keep), 3)
            dist.barrier()
            before = hosts.bytes_sent()
            train(model, 1)
            dist.barrier()
            found.append((lines[-1:], step_stats(model), hosts.bytes_sent() - before))
        return found

    with hosts.hosts(2, megabits=16) as made:
        usual, kept = run_ranks(body, 2, made, join_group=False)[0]
    for [line], stats, counted_by_the_kernel in usual, kept:
        assert "The network between hosts is the limit" in line
        assert stats.slowest_host == f"host{stats.slowest_rank}" and stats.bytes_within_hosts == 0
        assert 0.9 * counted_by_the_kernel < stats.bytes_across_hosts < counted_by_the_kernel
    assert 'keep_gathered="auto"' in usual[0][0] and "keep_gathered" not in kept[0][0]
    assert kept[1].bytes_across_hosts < 0.7 * usual[1].bytes_across_hosts


TRAINS = """
model = shard(Net())
optimizer = sgd(model)
for step in range(int(sys.argv[1 + rank])):
    (loss := loss_of(model, step)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"{step + 1},{loss.item()}", file=open("losses.csv", "a"), flush=True)
"""


def torchrun(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "-m", "fsdp_impl", "run", *arguments]
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environ = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    return subprocess.run(
        command, cwd=folder, env=os.environ | environ, capture_output=True, text=True, timeout=300
    )


@pytest.mark.slow
def test_run_writes_what_compare_reads_and_a_plot(tmp_path, monkeypatch):
    scripts.write(tmp_path, TRAINS)
    (tmp_path / "losses.csv").write_text("step,loss\n")
    done = torchrun(tmp_path, "--report-to", "out/a", "--report-every=5", "train.py", "12", "12")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"Net, step (\d+):", done.stderr) == ["5", "10"]
    records = list(map(json.loads, (tmp_path / "out/a/steps.jsonl").read_text().splitlines()))
    assert [record["step"] for record in records] == list(range(1, 13))
    assert (tmp_path / "out/a/steps.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.chdir(tmp_path)
    assert cli.main(["compare", "out/a", "losses.csv"]) == 0


@pytest.mark.slow
def test_a_script_whose_rank_has_fewer_batches_is_told_so(tmp_path):
    scripts.write(tmp_path, TRAINS)
    assert "rank 1: has finished its program" in torchrun(tmp_path, "train.py", "3", "2").stderr
