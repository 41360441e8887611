"""Which units `auto_shard` chooses."""

import pytest
from torch import nn

from fsdp_impl import FSDPError, FSDPModule, auto_shard, fully_shard
from fsdp_impl.api.auto import choose_units
from support.engine import Block, Stack, train_both, twins

BLOCKS = ["blocks.0", "blocks.1", "blocks.2"]


def chosen(model, policy=None):
    names = {module: name for name, module in model.named_modules()}
    return [names[unit] for unit in choose_units(model, policy)]


@pytest.mark.cpu_only
def test_repeated_blocks():
    mlp = lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))  # noqa: E731
    stage = lambda: nn.Sequential(Block(), Block())  # noqa: E731
    assert chosen(Stack()) == BLOCKS
    assert chosen(mlp()) == ["0", "2"]
    assert chosen(nn.Sequential(mlp(), mlp())) == ["0", "1"]
    assert chosen(nn.Sequential(stage(), stage())) == ["0.0", "0.1", "1.0", "1.1"]
    assert chosen(nn.Transformer(8, 2, 2, 2, 8, batch_first=True)) == [
        f"{half}.layers.{index}" for half in ("encoder", "decoder") for index in (0, 1)
    ]
    assert chosen(Block()) == []


@pytest.mark.cpu_only
def test_policies():
    model = Stack()
    assert chosen(model, Block) == chosen(model, 100) == BLOCKS
    assert chosen(model, {Block, nn.LayerNorm})[:2] == ["blocks.0.norm", "blocks.0"]
    assert chosen(model, 80)[:2] == ["blocks.0.up", "blocks.0"]
    assert chosen(model, lambda module: module is model.head) == ["head"]


@pytest.mark.cpu_only
def test_blocks_that_no_split_modules_leaves_out_do_not_fall_to_the_root():
    model = Stack()
    model._no_split_modules = ["LayerNorm"]
    assert chosen(model) == [name for block in BLOCKS for name in (f"{block}.norm", block)]
    model._no_split_modules = ["LayerNorm", "Linear"]
    assert not set(chosen(model)) & set(BLOCKS), "nothing is left for them to hold"

    towers = nn.ModuleDict(
        {"text": Stack(), "image": nn.Transformer(8, 2, 2, 2, 8, batch_first=True).encoder}
    )
    towers._no_split_modules = ["Stack"]
    assert chosen(towers) == ["text", "image.layers.0", "image.layers.1"]


def test_it_trains_and_keeps_existing_units(ranks):
    def body():
        model, plain = twins()
        fully_shard(model.blocks[0], reshard_after_forward=True)
        assert auto_shard(model) is model
        assert [n for n, m in model.named_modules() if isinstance(m, FSDPModule)] == ["", *BLOCKS]
        train_both(model, plain)

    ranks(3, body)


def test_bad_input_changes_nothing(ranks):
    def body():
        model = Stack()
        model.norm = nn.BatchNorm1d(2)
        for options, message in [
            ({"policy": "Block"}, "policy must be"),
            ({"policy": nn.Conv2d}, "Stack has none"),
            ({"reshard": True}, "no option reshard"),
            ({"grad_reduction": "avg"}, "grad_reduction must be"),
        ]:
            with pytest.raises(FSDPError, match=message):
                auto_shard(model, **options)
        assert not any(isinstance(module, FSDPModule) for module in model.modules())

    ranks(2, body)
