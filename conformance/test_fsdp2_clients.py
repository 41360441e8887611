"""What torch's other tools, and libraries written for FSDP2, do to a sharded module."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import checkpoint, replicate
from torch.distributed.tensor import DTensor

import fsdp_impl
from fsdp_impl import FSDPError, MixedPrecision, MixedPrecisionPolicy, fully_shard
from support.checks import Checks
from support.engine import (
    WIDTH,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    each_path,
    shard_blocks,
    sharded_twins,
    train_both,
    twins,
    whole,
)

check = Checks()


@check
def composable_checkpoint_before_and_after_sharding(mesh):
    for _ in each_path():
        model, plain = twins()
        checkpoint(model.blocks[0])
        checkpoint(model.blocks[2].up)
        shard_blocks(model, mesh)
        checkpoint(model.blocks[1])
        train_both(model, plain, steps=2, mesh=mesh)
        checkpoint(model)
        backward_both(model, plain, mesh=mesh)
        assert_same_gradients(model, plain)


@check
def composable_replicate_around_a_unit(mesh):
    model, plain = twins()
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    with pytest.raises(RuntimeError, match="already managed by `fully_shard`"):
        replicate(model.blocks[0])
    train_both(replicate(model), plain, mesh=mesh)


@check
def composable_replicate_inside_a_unit(mesh):
    model, plain = twins()
    replicate(model.blocks[1])
    train_both(fully_shard(model, mesh=mesh), plain, mesh=mesh)
    assert not isinstance(model.blocks[1].up.weight, DTensor)


def _scale(plain, factors, world):
    for name, param in plain.named_parameters():
        param.grad *= world / next(f for prefix, f in factors.items() if name.startswith(prefix))


@check
def a_divide_factor_holds_for_its_unit_and_those_below_without_one(mesh):
    world = mesh.size()
    for _ in each_path():
        for reproducible in (False, True):
            model, plain = twins()
            fully_shard(model.blocks[1].up, mesh=mesh)
            shard_blocks(model, mesh, reproducible=reproducible)
            model.blocks[1].set_gradient_divide_factor(8)
            backward_both(model, plain, mesh=mesh)
            _scale(plain, {"blocks.1": 8, "": world}, world)
            assert_same_gradients(model, plain)

            model.zero_grad(), plain.zero_grad()
            model.set_gradient_divide_factor(3)
            model.blocks[1].up.set_gradient_divide_factor(1)
            with model.no_sync():
                backward_both(model, plain, mesh=mesh)
            backward_both(model, plain, 1, mesh=mesh)
            _scale(plain, {"blocks.1.up": 1, "blocks.1": 8, "": 3}, world)
            assert_same_gradients(model, plain)


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x, skip_head=False):
        x = self.norm(x.bfloat16())
        return x if skip_head else self.head(x)


@check
def output_dtype_of_a_list_whose_last_module_does_not_run(mesh):
    dtypes = {"param_dtype": torch.bfloat16, "output_dtype": torch.float32}
    uncast = MixedPrecisionPolicy(**dtypes, cast_forward_inputs=False)
    for policy in (MixedPrecisionPolicy(**dtypes), uncast, MixedPrecision(**dtypes)):
        model = Headed()
        fully_shard([model.norm, model.head], mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh)
        x = batch(0, torch.float32)
        outputs = [model(x, skip_head=True), model(x), model.norm(x.bfloat16())]
        assert [each.dtype for each in outputs] == [torch.float32] * 3


class Encoder(Stack):
    def encode(self, x, fail=False):
        assert not isinstance(self.first.weight, DTensor)
        if fail:
            raise KeyError("on every rank")
        return self.blocks[0](x @ self.first.weight)


@check
def torchs_own_helpers(mesh):
    model, plain = sharded_twins(mesh, Encoder)
    fsdp.register_fsdp_forward_method(model, "encode")
    fsdp.share_comm_ctx([model, *model.blocks])
    with pytest.raises(KeyError):
        model.encode(batch(0), fail=True)
    train_both(model, plain, loss=lambda m, i: m.encode(batch(i)).square().mean(), mesh=mesh)


@check
def the_state_that_libraries_read(mesh):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, _ = sharded_twins(mesh, mp_policy=policy)
    assert model._get_fsdp_state()._mp_policy == policy
    assert model._get_fsdp_state() is model._get_fsdp_state()
    with pytest.raises(FSDPError, match=r"_device_handle belongs to the runtime of torch's FSDP2"):
        _ = model._get_fsdp_state()._device_handle
    with pytest.raises(FSDPError, match=r"reduce_dtype belongs to the runtime of torch's FSDP2"):
        model._get_fsdp_state()._fsdp_param_groups[0].reduce_dtype = None


def _gradients(shard, mesh, policy):
    torch.manual_seed(0)
    model = Stack()
    for module in (*model.blocks, model):
        shard(module, mesh=mesh, mp_policy=policy)
    model(batch(dist.get_rank(), torch.float32)).float().square().mean().backward()
    return [whole(param.grad) for param in model.parameters()]


@check
def no_reduce_dtype_means_what_it_does_in_this_torch(mesh):
    """Sums in bfloat16 can be told by their bits, on the transport that leaves them as they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSDP_IMPL_TRANSPORT", "collective")
        policy = MixedPrecisionPolicy(torch.bfloat16)
        ours, theirs = (_gradients(s, mesh, policy) for s in (fully_shard, fsdp.fully_shard))
    rounded = [all(torch.equal(g, g.bfloat16().float()) for g in each) for each in (ours, theirs)]
    assert rounded[0] == rounded[1]


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.body = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.body(self.gate(x.float()).softmax(-1).to(x.dtype))


test_clients = check.on((2,))


@pytest.mark.skipif(
    not hasattr(MixedPrecisionPolicy(), "param_dtype_override_fn"), reason="this torch has none"
)
def test_a_parameter_may_keep_its_own_dtype(ranks):
    def body():
        def gradients(shard, override):
            torch.manual_seed(0)
            model = Router()
            kept = set(model.gate.parameters())
            policy = MixedPrecisionPolicy(
                torch.bfloat16,
                torch.float32,
                param_dtype_override_fn=lambda param: override if param in kept else None,
            )
            shard(model, mp_policy=policy)
            model(batch(dist.get_rank(), torch.float32)).float().square().mean().backward()
            return [whole(param.grad) for param in model.parameters()]

        ours, theirs = (gradients(s.fully_shard, torch.float32) for s in (fsdp_impl, fsdp))
        torch.testing.assert_close(ours, theirs)
        with pytest.raises(
            FSDPError, match=r"param_dtype_override_fn returned 16 for gate\.weight"
        ):
            gradients(fully_shard, 16)

    ranks(2, body)
