"""Small training scripts for `check --script`, and a way to judge them."""

import textwrap

from fsdp_impl.harness.launchers import Launcher
from fsdp_impl.harness.scripts.check import check_script
from fsdp_impl.harness.scripts.verdicts import HIDDEN, MEMORY

# What a script for FSDP2 begins with. Its sizes are uneven on two and on three ranks.
PRELUDE = """
import copy, os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.a, self.b = (
            nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 5)) for _ in "ab"
        )
        self.head = nn.Linear(5, 5)

    def forward(self, x):
        return self.head(self.b(self.a(x)))


def shard(model, **options):
    for unit in model.a, model.b, model:
        fully_shard(unit, **options)
    return model


def loss_of(model, step):
    generator = torch.Generator().manual_seed(100 * step + rank)
    x = torch.randn(4, 5, generator=generator, device="cpu").to(torch.get_default_device())
    return (model(x).float() - 0.5).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


def train(model, optimizer=None, before_step=None, after_step=None):
    optimizer = optimizer or sgd(model)
    for step in range(100):
        loss_of(model, step).backward()
        if before_step:
            before_step(step)
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(step)
"""


def write(folder, body, name="train.py"):
    (path := folder / name).write_text(PRELUDE + textwrap.dedent(body))
    return path


def judge(script, *arguments, world=2, timeout=None, **options):
    launcher = Launcher("cpu", timeout)
    return check_script([str(script), *map(str, arguments)], [world], launcher, **options)


def verdicts(report):
    return {result.comparison: result.verdict for result in report.results}


def told(report):
    """All that the report says in words."""
    return "\n".join([*(r.account() for r in report.results), *report.notes, report.switch])


def assert_all_hold(report, proviso=""):
    expected = dict.fromkeys(["against the reference", "against FSDP2", MEMORY, HIDDEN], "holds")
    assert verdicts(report) == expected, told(report)
    safe = "Safe to switch: fsdp_impl and FSDP2 both match the reference."
    assert report.switch == safe + proviso
