"""What mistakes say. Each must be raised on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import FSDPError, MixedPrecision, fully_shard
from support.engine import Stack, assert_expected_inline, batch, shard_blocks, sharded_twins


@pytest.fixture
def message(ranks):
    def of(mistake):
        def body():
            with pytest.raises(FSDPError) as caught:
                mistake(dist.get_rank())
            return str(caught.value)

        first, *others = ranks(3, body)
        assert others == [first, first]
        return first

    return of


def test_different_models(message):
    def mistake(rank):
        fully_shard(nn.Linear(2, 3 if rank == 1 else 4))

    assert_expected_inline(
        message(mistake),
        """\
Cannot shard Linear, because the ranks disagree:
  ranks 0, 2: weight is float32[4, 2]
  rank 1: weight is float32[3, 2]
Build the same model on every rank, and shard it with the same calls and options.""",
    )


def test_different_options(message):
    def mistake(rank):
        fully_shard(nn.Linear(2, 2), reshard_after_forward=rank == 0)

    assert_expected_inline(
        message(mistake),
        """\
Cannot shard Linear, because the ranks disagree:
  rank 0: reshard_after_forward is True
  ranks 1, 2: reshard_after_forward is False
Build the same model on every rank, and shard it with the same calls and options.""",
    )


def test_a_bad_option_on_one_rank(message):
    def mistake(rank):
        fully_shard(nn.Linear(2, 2), grad_reduction="avg" if rank == 2 else "sum")

    assert_expected_inline(
        message(mistake),
        """Cannot shard Linear: grad_reduction must be "mean" or "sum", not 'avg'. (on rank 2)""",
    )


def test_a_callback_that_raises_on_some_ranks(message):
    def mistake(rank):
        fully_shard(nn.Linear(2, 2), shard_placement_fn=lambda _: {0: None}[rank])

    assert_expected_inline(
        message(mistake),
        """\
Cannot shard Linear: KeyError: 1 (on rank 1)
KeyError: 2 (on rank 2)""",
    )


def test_a_callback_that_raises_alike_on_all_ranks_keeps_its_error(ranks):
    def body():
        with pytest.raises(KeyError, match="weight"):
            fully_shard(nn.Linear(2, 2), shard_placement_fn=lambda _: {}["weight"])

    ranks(2, body)


def test_two_reductions_in_one_tree(message):
    def mistake(rank):
        model = Stack()
        fully_shard(model.blocks[0], grad_reduction="sum")
        fully_shard(model, grad_reduction="mean")

    assert_expected_inline(
        message(mistake),
        """grad_reduction holds for a whole model, but it is 'mean' for this unit and 'sum' for blocks.0. Give it once, or give every unit the same value.""",
    )


def test_different_numbers_of_passes(message):
    def mistake(rank):
        model, _ = sharded_twins()
        sum(model(batch(0)).sum() for _ in range(2 if rank == 0 else 1)).backward()

    assert_expected_inline(
        message(mistake),
        """\
The ranks are out of step:
  rank 0: waits to start a forward of Stack
  ranks 1, 2: waits to start a backward of Stack
Ranks may take any path inside a sharded root, but must call it, and backward, equally often. To run it on some ranks only, or a different number of times, have all enter fsdp_impl.unsharded(model).""",
    )


def test_different_models_called(message):
    def mistake(rank):
        models = [fully_shard(nn.Linear(2, 2)) for _ in range(2)]
        models[rank % 2](torch.ones(2))

    assert_expected_inline(
        message(mistake),
        """\
The ranks are out of step:
  ranks 0, 2: waits to start a forward of Linear (made by sharding call 1)
  rank 1: waits to start a forward of Linear (made by sharding call 2)
Ranks may take any path inside a sharded root, but must call it, and backward, equally often. To run it on some ranks only, or a different number of times, have all enter fsdp_impl.unsharded(model).""",
    )


def test_no_sync_on_one_rank(message):
    def mistake(rank):
        model, _ = sharded_twins(reshard_after_forward=True)
        model.blocks[1].set_requires_gradient_sync(rank != 1)
        model(batch(0)).sum().backward()

    assert_expected_inline(
        message(mistake),
        """\
The ranks disagree at the start of a backward of Stack:
  ranks 0, 2: gradients of blocks.1 are reduced
  rank 1: gradients of blocks.1 are not reduced (no_sync)
Every rank must make the same changes to the model, its options and its weights.""",
    )


def test_frozen_on_one_rank(message):
    def mistake(rank):
        model, _ = sharded_twins()
        model.head.bias.requires_grad_(rank != 0)
        model(batch(0))

    assert_expected_inline(
        message(mistake),
        """\
The ranks disagree at the start of a forward of Stack:
  rank 0: head.bias is float64[1] and not trained
  ranks 1, 2: head.bias is float64[1]
Every rank must make the same changes to the model, its options and its weights.""",
    )


def test_a_layer_added_on_one_rank(ranks):
    def body():
        model, _ = sharded_twins()
        if dist.get_rank() == 1:
            model.adapter = nn.Linear(2, 2)
        with pytest.raises(FSDPError) as caught:
            model(batch(0))
        return str(caught.value)

    bystander, culprit = ranks(2, body)
    assert culprit in bystander
    assert_expected_inline(
        bystander,
        """\
The model cannot run on every rank:
  rank 1: adapter.weight and 1 more joined the model after it was sharded, so each rank would train a copy of its own. Add adapters and new layers before sharding, or call fully_shard on each new module and then build the optimizer.""",
    )


def test_an_optimizer_from_before_sharding(message):
    def mistake(rank):
        model = Stack()
        optimizer = torch.optim.SGD(model.parameters())
        shard_blocks(model)
        optimizer.step()

    assert_expected_inline(
        message(mistake),
        """SGD.step was given first.weight as it was before sharding, which the model no longer trains. Take model.parameters(), and build the optimizer, after sharding. If the parameter is tied to a module outside every unit, shard the root too.""",
    )


def test_a_write_in_the_forward(message):
    def mistake(rank):
        model = fully_shard(nn.Linear(2, 3), mp_policy=MixedPrecision(torch.bfloat16))
        model.register_forward_pre_hook(lambda module, _: module.weight.data.zero_()[0])
        model(torch.ones(2))
        model.state_dict()  # a forward does not wait for a device's verdict

    assert_expected_inline(
        message(mistake),
        """The forward wrote to weight, and the shards cannot take the write from the gathered copy, as under mixed precision. Make the change between steps instead, in place under torch.no_grad(), or compute a new tensor from the weight and use that.""",
    )


def test_a_tie_between_precisions(message):
    def mistake(rank):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        fully_shard(model[0], mp_policy=MixedPrecision(torch.bfloat16))
        fully_shard(model)(torch.ones(2))

    assert_expected_inline(
        message(mistake),
        """1.weight and 0.weight are one parameter, but their units compute in torch.float32 and torch.bfloat16. Give both the same param_dtype.""",
    )
