"""The optimizer alone: Muon at its owners, and AdamW on the shards, beside FSDP2 and DDP."""

import timeit
from dataclasses import replace
from functools import partial
from statistics import median

import torch

from fsdp_impl import shard_optimizer
from perf.contenders import OURS, RIVAL, line_up
from perf.ratios import Ratio
from perf.workloads import SHAPES, transformer

WIDTHS = (96, 192, 256, 384, 512, 1024)


def muon(parameters):
    return torch.optim.Muon([param for param in parameters if param.ndim == 2])


def width_for_muon():
    """The first at which a matrix takes 15 ms. CPUs differ tenfold in Muon's bf16 products."""
    for width in WIDTHS:
        matrix = torch.zeros(4 * width, width, requires_grad=True)
        matrix.grad = torch.randn_like(matrix)
        if min(timeit.repeat(muon([matrix]).step, number=1)) > 0.015:
            break
    return width


def race(rig, figures, record, row, jobs, goals):
    """Steps on the gradients of one backward. `goals` are speed-ups on two CPU ranks."""

    def prepare(name):
        training = line_up(same_malloc=True)[name].start(jobs[name], rig.device)
        training.passes()
        return {name: training.engine.optimizer.step}

    times = rig.interleave(*(partial(prepare, name) for name in jobs), seconds=9)
    record(times, OURS)
    speed_ups = {name: Ratio.of(times[name], times[OURS]) for name in goals}
    cells = {OURS: f"{median(times[OURS]) * 1e3:.1f} ms"}
    for name, ratio in speed_ups.items():
        cells |= {f"speed-up over {name}": f"{ratio}", f"goal over {name}": f"{goals[name]:.2f}"}
    figures.add("optimizers", row, cells)
    for name, ratio in speed_ups.items():
        goal = goals[name] if rig.device == "cpu" else 1.0
        assert ratio.high >= goal, f"{ratio} times the speed under {name}"


def test_muon(rig, figures, record):
    print("width", width := rig.run(width_for_muon)[0])
    stock = replace(transformer(width, blocks=8, tokens=32), optimizer=muon)
    ours = replace(stock, optimizer=lambda parameters: shard_optimizer(muon(parameters)))
    jobs = {OURS: ours, RIVAL: stock, "DDP": stock}
    race(rig, figures, record, "Muon", jobs, {RIVAL: 1.3, "DDP": 1.7})


def test_adamw_on_small_tensors(rig, figures, record):
    jobs = dict.fromkeys((OURS, "DDP", RIVAL), SHAPES["deep"])
    race(rig, figures, record, "AdamW, deep", jobs, {RIVAL: 1.3, "DDP": 1.0})
