"""A process group numbers its ranks in ascending order, however its mesh lists them."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl import (
    FSDPError,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    save_checkpoint,
    shard_optimizer,
    stream_weights,
)
from support.engine import Stack, backward_both, batch, shard_blocks, sharded_twins, twins
from support.state import assert_same


def mesh_of(grid):
    names = ("replicate", "shard")[-torch.tensor(grid).ndim :]
    return DeviceMesh(torch.get_default_device().type, grid, mesh_dim_names=names)


@pytest.mark.parametrize("grid", [[2, 0, 1], [[3, 1], [2, 0]]], ids=str)
def test_weights_keep_their_rows_in_order(ranks, tmp_path, grid):
    def body():
        model, plain = sharded_twins(mesh_of(grid))
        assert_same(full_state_dict(model, rank0_only=False), plain.state_dict())
        assert_same(dict(stream_weights(model)), plain.state_dict())

        save_checkpoint(tmp_path / "saved", model)
        for mesh in None, mesh_of(grid):
            load_checkpoint(tmp_path / "saved", other := shard_blocks(Stack().double(), mesh))
            assert torch.equal(other(batch(0)), plain(batch(0)))

        plain = Stack().double()
        load_full_state_dict(model, plain.state_dict())
        assert torch.equal(model(batch(0)), plain(batch(0)))

        backward_both(model, plain)
        shard_optimizer(torch.optim.Adafactor(model.parameters())).step()
        torch.optim.Adafactor(plain.parameters()).step()
        torch.testing.assert_close(model(batch(0)), plain(batch(0)))

    ranks(torch.tensor(grid).numel(), body)


def test_replicas_that_would_hold_different_shards_are_refused(ranks):
    def body():
        with pytest.raises(FSDPError, match="ranks 1, 3 would hold different shards"):
            shard_blocks(twins()[0], mesh_of([[3, 0], [1, 2]]))

    ranks(4, body)
