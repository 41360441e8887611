"""`auto_shard` cuts stacked experts where no padding is needed, and files of any layout load."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

from fsdp_impl import auto_shard, load_checkpoint, save_checkpoint
from support.engine import on_mesh, whole
from support.huggingface_models import build, tokens

BY_EXPERT = {"shard_placement_fn": lambda _: None}


def dims_of(model):
    return {name: p.placements[-1].dim for name, p in model.named_parameters() if p.ndim == 3}


def train(model, optimizer, seed):
    """All ranks have the same batch, so the mean is one process's gradient."""
    batch = tokens(seed, 2, 6)
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_same_weights(model, plain):
    found = {name: whole(param) for name, param in model.named_parameters()}
    torch.testing.assert_close(found, dict(plain.named_parameters()))


def body(mesh, folder):
    shards = mesh.size(-1)
    shapes = [(5, 12, 8), (5, 7, 12), (6, 12, 12), (1, 6, 12), (7, 6, 3)]
    others = auto_shard(nn.ParameterList(map(torch.ones, shapes)), mesh=mesh)
    assert list(dims_of(others).values()) == [1, 2, 0, 0, 0]

    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    plain, old = build("mixtral"), auto_shard(build("mixtral"), mesh=mesh, **BY_EXPERT)
    plain.save_pretrained(own := folder / f"pretrained-{mesh.get_rank()}")
    torch.distributed.barrier()
    with torch.device("meta"):
        empty = type(plain)(plain.config)
    new = auto_shard(empty, mesh=mesh, weights=own.with_name("pretrained-0"))
    assert_same_weights(new, plain)
    assert set(dims_of(old).values()) == {0}
    for name in dims_of(new):
        param = new.get_parameter(name)
        assert param.placements[-1] != Shard(0)
        assert param.to_local().numel() * shards == param.numel()

    models = plain, old, new
    optimizers = dict(zip(models, (sgd(each.parameters()) for each in models), strict=True))
    for seed, (saver, loader) in enumerate([(old, new), (new, old)]):
        for model in plain, saver:
            train(model, optimizers[model], seed)
        save_checkpoint(folder / str(seed), saver, optimizers[saver])
        load_checkpoint(folder / str(seed), loader, optimizers[loader])
    train(plain, optimizers[plain], 2)
    train(old, optimizers[old], 2)
    assert_same_weights(old, plain)


@pytest.mark.parametrize("shape", [(3,), pytest.param((2, 2), marks=pytest.mark.slow)])
def test_five_experts(ranks, tmp_path, shape):
    on_mesh(ranks, shape, body, tmp_path)
