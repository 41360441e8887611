"""Every format version that was ever written keeps opening.

`stored/version-N` is never written again. For a new version, run this module with `python -m`.
"""

import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import (
    full_state_dict,
    fully_shard,
    load_checkpoint,
    optim_state_dict,
    save_checkpoint,
)
from fsdp_impl.checkpoint import storage
from fsdp_impl.harness.ranks import run_ranks
from support.state import assert_same, refusal

STORED = Path(__file__).parent / "stored"
WEIGHT = torch.arange(6.0).view(3, 2)


def job():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.tensor(0))
    if dist.is_initialized():
        fully_shard(model)
    return model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)


def write(path):
    model, optim = job()
    model.load_state_dict({"0.weight": WEIGHT, "1.weight": WEIGHT, "count": torch.tensor(7)})
    model[0].weight.grad = model[0].weight.detach() * 2
    optim.param_groups[0]["lr"] = 0.25
    optim.step()
    torch.manual_seed(dist.get_rank()), random.seed(dist.get_rank())
    save_checkpoint(path, model, optim, extra={"step": 1})


def read(path):
    model, optim = job()
    extra = load_checkpoint(path, model, optim)
    state = optim_state_dict(model, optim)
    settings = state["param_groups"][0]
    generators = torch.initial_seed(), random.random()
    return extra, full_state_dict(model), state["state"], settings["lr"], generators


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
def test_a_stored_checkpoint_opens(ranks, version):
    path = STORED / f"version-{version}"
    weights = {"0.weight": WEIGHT / 2, "1.weight": WEIGHT / 2, "count": torch.tensor(7)}
    expected = {"step": 1}, weights, {"0.weight": {"momentum_buffer": WEIGHT * 2}}, 0.25
    for rank, found in [(0, read(path)), *enumerate(ranks(2, read, path))]:
        assert_same(found, (*expected, (rank, random.Random(rank).random())))


def base(first=0.0):
    model = nn.Linear(2, 3, bias=False).requires_grad_(False)
    model.weight.copy_(WEIGHT + first)
    return model


def test_a_stored_checkpoint_without_its_base_knows_that_base():
    load_checkpoint(STORED / "without-base", base())
    assert "other values" in refusal(load_checkpoint, STORED / "without-base", base(0.01))


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        save_checkpoint(tmp_path, *job())
    assert "upgrade fsdp-impl" in refusal(load_checkpoint, tmp_path, *job())


if __name__ == "__main__":
    target = STORED / f"version-{storage.FORMAT_VERSION}"
    if not target.exists():
        run_ranks(write, 2, target)
    if not (target := STORED / "without-base").exists():
        save_checkpoint(target, base(), ignore_frozen_params=True)
