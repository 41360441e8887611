"""`auto_wrap_bn`, and BatchNorm in low-precision units."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fsdp_impl import FSDPError, FSDPModule, MixedPrecision, auto_shard, auto_wrap_bn, fully_shard
from support.engine import (
    assert_same_gradients,
    batch,
    each_path,
    meshes,
    on_mesh,
    twins,
    whole,
)
from support.wires import recording


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(5, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5), nn.ReLU(True)]
        self.body = nn.Sequential(*layers, *copy.deepcopy(layers[:2]))

    def forward(self, x):
        out = self.body(x)
        out += x
        return out.relu()


def resnet():
    stem = nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5)
    return nn.Sequential(*stem, Residual(), Residual(), nn.Flatten(), nn.Linear(80, 3))


def images(step, dtype=torch.float64):
    return batch(step * 10 + dist.get_rank(), dtype, (4, 3, 6, 6))


def batch_norms(model):
    return [module for module in model.modules() if "BatchNorm" in type(module).__name__]


@meshes
def test_equals_ddp_with_running_statistics(ranks, shape):
    def body(mesh):
        for _ in each_path():
            model, plain = twins(lambda: resnet().to(memory_format=torch.channels_last))
            auto_shard(model, mesh=mesh)
            ddp = DistributedDataParallel(plain, broadcast_buffers=False)
            optimizers = [torch.optim.SGD(m.parameters(), 0.05, 0.9) for m in (model, ddp)]
            for step in range(3):
                for each, optimizer in zip((model, ddp), optimizers, strict=True):
                    optimizer.zero_grad()
                    each(images(step)).square().mean().backward()
                    optimizer.step()
                assert_same_gradients(model, plain)
            torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
            torch.testing.assert_close(model.eval()(images(9)), plain.eval()(images(9)))
            for layer in batch_norms(model):
                assert isinstance(layer, FSDPModule)
                assert layer.weight.to_local().shape == (5,)

    on_mesh(ranks, shape, body)


@pytest.mark.parametrize("wrapped", [True, False], ids=["own unit", "left inside"])
def test_stored_precision_is_kept_in_a_low_precision_model(ranks, wrapped):
    def body():
        pairs = [(torch.float32, torch.bfloat16), (torch.float32, torch.float16)]
        for stored, low in (*pairs, (torch.float64, torch.float32)):
            model, plain = twins(resnet, stored)
            if wrapped:
                auto_wrap_bn(model)
            fully_shard(model, mp_policy=MixedPrecision(low, stored, buffer_dtype=low))
            seen = []
            model[1].register_forward_hook(lambda m, *_, to=seen: to.append(m.weight.dtype))
            output = model(images(0, stored))
            assert output.dtype == low
            assert seen == [stored] == [model[1].running_var.dtype]
            output.float().square().mean().backward()

            for layer in plain.modules():  # by hand: everything low but the BatchNorms
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    layer.to(low)
                elif isinstance(layer, nn.BatchNorm2d) and stored != torch.float32:
                    layer.register_forward_pre_hook(lambda _, args: args[0].double())
                    layer.register_forward_hook(lambda _, args, out: out.float())
            plain(images(0, stored).to(low)).float().square().mean().backward()
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                dist.all_reduce(expected := theirs.grad.to(stored))
                torch.testing.assert_close(whole(ours.grad), expected / 2, rtol=0, atol=0)

    ranks(2, body)


def test_a_hundred_batch_norms_cost_one_message(ranks):
    def body():
        layers = [nn.BatchNorm1d(4) for _ in range(100)] + [nn.SyncBatchNorm(4).eval()]
        model = auto_shard(nn.Sequential(*layers), reshard_after_forward=True)
        assert all(isinstance(layer, FSDPModule) for layer in model)
        with recording() as log:
            model(batch(0, torch.float32, (8, 4))).square().sum().backward()
        assert len(log) == 1

    ranks(2, body)


def test_single_rank_pg_keeps_gradients_local(ranks):
    def body():
        model, plain = twins(resnet)
        fully_shard(auto_wrap_bn(model, single_rank_pg=True))
        for each in (model, plain):
            each(images(0)).square().mean().backward()
        for ours, theirs in zip(batch_norms(model), batch_norms(plain), strict=True):
            torch.testing.assert_close(ours.weight.grad.to_local(), theirs.weight.grad)
        torch.optim.AdamW(model.parameters(), foreach=True).step()

    ranks(2, body)


def test_wrapping_after_sharding_is_refused(ranks):
    def body():
        with pytest.raises(FSDPError, match="Call auto_wrap_bn before fully_shard"):
            auto_wrap_bn(fully_shard(resnet()))

    ranks(2, body)
