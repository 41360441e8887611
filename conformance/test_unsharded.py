"""`unsharded`: whole parameters, and ranks that need not keep step."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fsdp_impl import FSDPError, MixedPrecision, clip_grad_norm_, unsharded
from support.engine import (
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    meshes,
    on_mesh,
    sharded_twins,
    squared,
    train_both,
)
from support.wires import recording


@meshes
def test_ranks_run_different_numbers_of_passes(ranks, shape):
    def body(mesh):
        for _ in each_path():
            model, plain = sharded_twins(mesh)
            with unsharded(model), recording() as log:
                for index in range(dist.get_rank()):
                    squared(model, index).backward()
            assert log == []
            for rank in range(mesh.size()):
                for index in range(rank):
                    (squared(plain, index) / mesh.size()).backward()
            assert_same_gradients(model, plain)
            train_both(model, plain)

    on_mesh(ranks, shape, body)


@meshes
def test_writes_are_dropped_or_the_first_ranks_are_kept(ranks, shape):
    def body(mesh):
        model, plain = sharded_twins(mesh, mp_policy=MixedPrecision(torch.bfloat16))
        for writeback in (False, True):
            with unsharded(model, writeback=writeback):
                torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
                assert model(batch(0)).dtype == torch.bfloat16
                model.first.weight.data.add_(1 + dist.get_rank())
                model.head.bias.data = model.head.bias.data * 2
            if writeback:
                plain.first.weight.data.add_(1)
                plain.head.bias.data.mul_(2)
            assert_same_weights(model, plain)

    on_mesh(ranks, shape, body)


def test_part_of_a_model_nesting_and_exceptions(ranks):
    def body():
        model, plain = sharded_twins(reshard_after_forward=True)
        with unsharded(model.blocks[1]):
            assert isinstance(model.first.weight, DTensor)
            if dist.get_rank() == 0:
                torch.testing.assert_close(model.blocks[1](batch(0)), plain.blocks[1](batch(0)))
            with unsharded(model):
                assert torch.equal(model.first.weight, plain.first.weight)
            assert torch.equal(model.blocks[1].up.weight, plain.blocks[1].up.weight)
            torch.testing.assert_close(model(batch(0)), plain(batch(0)))
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(FSDPError, match="inside unsharded"), unsharded(model, writeback=True):
            model.first.weight.data.zero_()
            optimizer.step()
        train_both(model, plain)

    ranks(2, body)


def test_unshard_and_reshard_act_on_one_unit(ranks):
    def body():
        model, plain = sharded_twins()
        model.blocks[0].unshard(), model.blocks[1].unshard(), model.blocks[0].reshard()
        assert [isinstance(b.up.weight, DTensor) for b in model.blocks] == [True, False, True]
        backward_both(model, plain)
        assert_same_gradients(model, plain)

    ranks(2, body)


def test_shown_parameters_are_not_mistaken_for_the_trained_ones(ranks):
    def body():
        model, plain = sharded_twins()
        backward_both(model, plain)
        with unsharded(model):
            optimizer = torch.optim.SGD(model.parameters())
            with pytest.raises(FSDPError, match="gathered copy of first"):
                clip_grad_norm_(model.parameters(), 1)
            model.zero_grad()
            model.head.requires_grad_(False)
        assert all(param.grad is None for param in model.parameters())
        assert not model.head.weight.requires_grad
        with pytest.raises(FSDPError, match="gathered copy of first"):
            optimizer.step()
        model.unshard()
        model.first.weight.data.zero_()
        with pytest.raises(FSDPError, match="written to after unshard"):
            model.reshard()

    ranks(2, body)


def test_compiled_code_reads_a_shown_weight(ranks):
    def body():
        (model, plain), x = sharded_twins(), batch(0)
        read = torch.compile(lambda: x @ model.first.weight.T, backend="eager", fullgraph=True)
        with unsharded(model):
            assert torch.equal(read(), x @ plain.first.weight.T)

    ranks(2, body)
