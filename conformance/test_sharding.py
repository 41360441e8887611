"""What `fully_shard` makes of a model, and that each of its arguments still trains it right."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from fsdp_impl import (
    CPUOffloadPolicy,
    FSDPError,
    clip_grad_norm_,
    fully_shard,
    register_fsdp_forward_method,
)
from fsdp_impl.model.unit import unit_of
from fsdp_impl.runtime.roots import passes_of
from support.engine import (
    WIDTH,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    meshes,
    on_mesh,
    shard_blocks,
    sharded_twins,
    squared,
    train_both,
    twins,
    whole,
)


@meshes
def test_shards_are_fsdp2s(ranks, shape):
    def body(mesh):
        ours, theirs = twins()
        shard_blocks(ours, mesh)
        fsdp.fully_shard(theirs, mesh=mesh)
        for (name, a), (expected_name, b) in zip(
            ours.named_parameters(), theirs.named_parameters(), strict=True
        ):
            assert isinstance(a, DTensor)
            assert (name, a.placements) == (expected_name, b.placements)
            assert isinstance(a, nn.Parameter)
            assert torch.equal(a.to_local(), b.to_local())

    on_mesh(ranks, shape, body)


@pytest.mark.parametrize("shape", [(1,), (4,), (2, 2), (2, 1)])
def test_reshard_after_forward(ranks, shape):
    def body(mesh):
        for _ in each_path():
            for choice in (None, True, False, *[2] * (shape == (4,))):
                train_both(*sharded_twins(mesh, reshard_after_forward=choice), steps=2)

    on_mesh(ranks, shape, body)


def test_list_nested_and_frozen_units(ranks):
    def body():
        for _ in each_path():
            model, plain = twins(lambda: Stack(depth=4))
            for each in (model, plain):
                each.blocks[0].requires_grad_(False)
                each.blocks[1].up.weight.requires_grad_(False)
            fully_shard(model.blocks[1].up)
            fully_shard([model.blocks[0], model.blocks[1]], reshard_after_forward=True)
            fully_shard([model.blocks[3], model.head])
            train_both(fully_shard(model), plain)

    ranks(3, body)


def test_blocks_without_a_sharded_root(ranks):
    def body():
        model, plain = twins(lambda: nn.Sequential(*Stack().blocks))
        for block in model:
            fully_shard(block)
        train_both(model, plain)

    ranks(2, body)


@meshes
def test_shard_placement_fn(ranks, shape):
    def body(mesh):
        def choose(param):
            return Shard(-1) if param.ndim == 2 else Replicate() if param.numel() == 1 else None

        for _ in each_path():
            model, plain = sharded_twins(mesh, shard_placement_fn=choose)
            assert model.first.weight.placements[-1] == Shard(1)
            assert model.head.bias.placements[-1] == Replicate()
            train_both(model, plain)

    on_mesh(ranks, shape, body)


def test_ignored_parameters_stay_local(ranks):
    def body():
        model, plain = twins()
        bias = model.head.bias
        shard_blocks(model, ignored_params={bias})
        for each in (model, plain):
            each(batch(dist.get_rank())).square().sum().backward()
        assert model.head.bias is bias
        torch.testing.assert_close(bias.grad, plain.head.bias.grad)

    ranks(2, body)


def test_cpu_offload(ranks):
    def body():
        for _ in each_path():
            model, plain = sharded_twins(offload_policy=CPUOffloadPolicy())
            train_both(model, plain)
            model(batch(0)).sum().backward()
            assert all(p.to_local().is_cpu and p.grad.to_local().is_cpu for p in model.parameters())

    ranks(2, body)


@meshes
def test_meta_construction(ranks, shape):
    def body(mesh):
        with torch.device("meta"):
            model = Stack().double()
        model.head.weight.no_decay = True
        shard_blocks(model, mesh)
        with pytest.raises(FSDPError, match="still on the meta device"):
            model(batch(0))
        model.to_empty(device=mesh.device_type)
        assert model.head.weight.no_decay
        with torch.no_grad():
            for param in model.parameters():
                param.to_local().normal_(std=0.3)  # each rank has its own seed
            model(batch(0))
        _, plain = twins()
        plain.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
        train_both(model, plain)  # fails unless the replicas have become equal

    on_mesh(ranks, shape, body)


def test_other_ways_into_a_unit(ranks):
    class Model(Stack):
        def embed(self, x):
            return self.blocks[0](nn.functional.linear(x, self.first.weight))

    def loss(model, index):
        x = batch(index)
        parts = model.embed(x), model.forward(x), model.head(x), model.blocks[1].up(x)
        return sum(part.square().mean() for part in (*parts, model.blocks[2](x)))

    def body():
        for _ in each_path():
            model, plain = sharded_twins(make=Model)
            register_fsdp_forward_method(model, "embed")
            train_both(copy.deepcopy(model), copy.deepcopy(plain), loss=loss)
            train_both(model, plain, loss=loss)

    ranks(2, body)


def test_recurrent_and_attention_layers(ranks):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            attention = nn.TransformerEncoderLayer(WIDTH, 1, 9, dropout=0.0)
            self.blocks = nn.ModuleList([nn.LSTM(WIDTH, WIDTH), attention])

        def forward(self, x):
            return self.blocks[1](self.blocks[0](self.blocks[0](x)[0])[0])[:, 0]

    def body():
        for _ in each_path():
            model, plain = sharded_twins(make=Model)
            train_both(model, plain)
            assert_same_weights(copy.deepcopy(model), plain)

    ranks(2, body)


def test_a_forward_may_flatten_a_recurrent_layer(ranks):
    class LSTM(nn.LSTM):
        def flatten_parameters(self):
            """torch's moves the weights only for cuDNN. This does on any device."""
            for weight in self._flat_weights:
                weight.data = weight.detach().clone()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([LSTM(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH)])

        def forward(self, x):
            for block in self.blocks:
                block.flatten_parameters()
                x, _ = block(x)
            return x

    def body():
        model, plain = twins(Model)
        train_both(fully_shard(model), plain)

    ranks(2, body)


def test_units_on_different_meshes(ranks):
    def body(mesh):
        model, plain = twins()
        fully_shard(model.blocks[1], mesh=mesh)
        train_both(fully_shard(model), plain)

    on_mesh(ranks, (2, 2), body)


def test_a_slice_of_a_sharded_sequential_is_plain(ranks):
    def body():
        model = fully_shard(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
        assert type(model[:1]) is nn.Sequential

    ranks(1, body)


@pytest.mark.cpu_only
def test_import_is_light():
    heavy = "matplotlib rich transformers safetensors torch._dynamo torch.distributed.checkpoint"
    script = f"import sys, fsdp_impl; print([m for m in {heavy.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_small_parameters_of_every_kind_start_as_the_first_ranks(ranks):
    def build(seed):
        torch.manual_seed(seed)
        with torch.inference_mode():
            loaded = nn.Parameter(torch.randn(3), requires_grad=False)
        values = [torch.randn(shape) for shape in [(4, 3), (), (0, 2), (5,)]]
        values += [torch.randn(3, 4).T, torch.randn(1).expand(3), torch.randn(1 << 19)]
        values += [torch.randn(2, 3).to(dtype) for dtype in [torch.bfloat16, torch.float32] * 2]
        return nn.ParameterList([*values, loaded])

    def body():
        model = fully_shard(build(dist.get_rank()))
        for ours, first in zip(model.parameters(), build(0).parameters(), strict=True):
            assert torch.equal(whole(ours), first)

    ranks(2, body)


def test_single_elements_with_stride_zero(ranks):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.one = nn.Parameter(torch.ones(1))
            self.register_buffer("spread", torch.ones(1).expand(3))

        def forward(self, x):
            return x.sum() + self.one.sum()

    def body():
        model, plain = twins(Odd)
        backward_both(fully_shard(model), plain, loss=lambda m, index: m(batch(index)))
        assert_same_gradients(model, plain)

    ranks(2, body)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_submodules(ranks):
    def body():
        model, plain = twins(lambda: nn.Sequential(nn.Linear(7, 3), torch.jit.script(nn.Tanh())))
        backward_both(fully_shard(model), plain)
        assert_same_gradients(model, plain)
        with pytest.raises(FSDPError, match="TorchScript"):
            fully_shard(nn.Sequential(torch.jit.script(nn.Linear(2, 2))))

    ranks(2, body)


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("part", ["head", "blocks.1", ""])
def test_a_forward_may_freeze_and_unfreeze(ranks, trainable, part):
    def body():
        for _ in each_path():
            models = sharded_twins()
            for model in models:
                module = model.get_submodule(part).requires_grad_(not trainable)

                def toggle(*_, module=module, model=model):
                    module.requires_grad_(trainable)
                    model.first.requires_grad_(True)

                model.register_forward_pre_hook(toggle)
            train_both(*models)

    ranks(2, body)


def test_a_conversion_while_an_old_graph_lives(ranks):
    def body():
        model, plain = sharded_twins()
        kept = model(batch(0))
        backward_both(model.to(kept.device), plain)
        assert_same_gradients(model, plain)

    ranks(2, body)


def test_another_model_is_sharded_between_a_forward_and_its_backward(ranks):
    def body():
        model, plain = sharded_twins()
        with model.no_sync():
            loss = squared(model, dist.get_rank())
            sharded_twins()
            with torch.no_grad():
                model(batch(0))
            loss.backward()
        (sum(squared(plain, rank) for rank in range(2)) / 2).backward()
        expected = nn.utils.get_total_norm([param.grad for param in plain.parameters()])
        assert torch.allclose(clip_grad_norm_(model.parameters(), 1e9), expected)

    ranks(2, body)


def test_sharding_another_model_leaves_a_running_one_as_it_is(ranks):
    def body():
        model, plain = sharded_twins()
        model(batch(0))
        passes = passes_of(unit_of(model))
        sharded_twins()
        model(batch(0))
        assert passes_of(unit_of(model)) is passes
        fully_shard(model.first)  # a unit that joins the model changes none of its tables
        assert torch.allclose(model(x := batch(0)), plain(x))
        assert unit_of(model.first) in passes_of(unit_of(model)).structure.number_of

    ranks(2, body)


def test_a_model_is_taken_apart(ranks):
    def body():
        model, plain = sharded_twins()
        model(x := batch(0))
        removed, model.blocks[0] = model.blocks[0], nn.Identity()
        model.again = nn.Linear(WIDTH, WIDTH, bias=False)
        model.again.weight = model.first.weight
        assert torch.allclose(removed(x), plain.blocks[0](x))
        assert torch.allclose(model.again(x), x @ plain.first.weight.T)

    ranks(2, body)


@pytest.mark.cpu_only
def test_a_real_group_that_is_fake_for_another_device(ranks):
    def body():
        import torch.testing._internal.distributed.fake_pg

        mesh = DeviceMesh.from_group(dist.new_group(backend="cpu:gloo,meta:fake"), "cpu")
        layer = nn.Linear(4, 4)  # another on each rank
        own = layer.weight.detach().clone()
        return torch.equal(whole(fully_shard(layer, mesh=mesh).weight), own)

    assert ranks(2, body) == [True, False]
