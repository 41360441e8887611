"""HSDP needs `mesh_dim_names`, and all-gather extensions see only the shard mesh."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from conformance.test_custom_collectives import Gather
from examples.int8_all_gather import Int8Gathered, gather_linears_as_int8, quantize
from fsdp_impl import FSDPError, MixedPrecision, fully_shard
from support.checks import Checks
from support.engine import (
    Stack,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    make_mesh,
    meshes,
    on_mesh,
    shard_blocks,
    train_both,
    twins,
    whole,
)
from support.wires import recording

check = Checks()
meshes_seen = []


def take_meshes_seen():
    return meshes_seen  # a closure would be sent a copy of the list


class Halves(Int8Gathered):
    """The short signature: lossless, as two tensors of other dtypes and a count of rows."""

    def fsdp_pre_all_gather(self, mesh):
        meshes_seen.append(mesh)
        signs = self.values_ < 0
        return (self.values_.abs().view(torch.int64), signs, torch.tensor(len(self))), "note"

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        magnitudes, signs, rows = gathered
        assert (metadata, rows.sum()) == ("note", len(signs))
        weight = (magnitudes.view(torch.float64) * (1 - 2 * signs)).to(param_dtype)
        return weight, (weight,)


class StaysWrapped(Int8Gathered):
    """The long signature. The forward gets a subclass too, as it does with float8 weights."""

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        meshes_seen.append(mesh)
        assert (outer_size, outer_stride) == (module.size, (module.size[1], 1))
        assert mp_policy.param_dtype is None
        return (self.values_,), None

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        return StaysWrapped(gathered[0]), gathered


class SendsItself(Int8Gathered):
    """What travels is a wrapper's values, which the second hook gets as a plain tensor."""

    def fsdp_pre_all_gather(self, mesh):
        return (self,), None

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        assert type(gathered[0]) is torch.Tensor
        return gathered[0], gathered


def extended_twins(subclass):
    model, plain = twins()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.size = layer.weight.shape
            layer.weight = nn.Parameter(subclass(layer.weight.detach()))
    return model, plain


def test_an_unnamed_2d_mesh_is_refused(ranks):
    def body():
        model = Stack()
        mesh = init_device_mesh(torch.get_default_device().type, (2, 1))
        with pytest.raises(FSDPError, match=r'mesh_dim_names=\("replicate", "shard"\)'):
            fully_shard(model, mesh=mesh)
        assert type(model) is Stack

    ranks(2, body)


@pytest.mark.parametrize("shape", [(3,), (2, 2), (2, 2, 1), (1, 2, 2)])
def test_hooks_of_both_signatures_get_the_shard_mesh(ranks, shape):
    def body():
        names = ("replicate", "shard", "other")[: max(len(shape), 2)]
        full = make_mesh(shape, names)
        mesh = full["replicate", "shard"] if len(shape) == 3 else full
        for _ in each_path():
            for subclass in (Halves, StaysWrapped, SendsItself):
                model, plain = extended_twins(subclass)
                train_both(shard_blocks(model, mesh), plain, steps=2, mesh=mesh)
        return {(m.mesh_dim_names, m == full["shard"]) for m in take_meshes_seen()}

    assert all(seen == {(("shard",), True)} for seen in ranks(torch.Size(shape).numel(), body))


@meshes
def test_the_int8_example_trains_on_quantized_weights(ranks, shape):
    def body(mesh):
        for _ in each_path():
            model, plain = twins()
            shard_blocks(gather_linears_as_int8(model), mesh)
            for layer in plain.modules():
                if isinstance(layer, nn.Linear):
                    layer.weight.data = torch.mul(*quantize(layer.weight.data))
            backward_both(model, plain)
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(whole(ours.grad), theirs.grad)

    on_mesh(ranks, shape, body)


def test_a_custom_all_gather_gets_all_their_tensors_in_one_call(ranks):
    def body():
        model, plain = extended_twins(Halves)
        shard_blocks(model).blocks[0].set_custom_all_gather(gather := Gather())
        torch.testing.assert_close(model(batch(0)), plain(batch(0)))
        assert [dtype for _, dtype in gather.buffers] == [torch.uint8] and len(gather.calls) == 1

    ranks(2, body)


def test_the_int8_example_sends_fewer_bytes(ranks):
    def body():
        sent = []
        for convert in (gather_linears_as_int8, lambda model: model):
            model = convert(nn.Linear(256, 256, bias=False))
            fully_shard(model, mp_policy=MixedPrecision(torch.bfloat16))
            with recording() as log:
                assert model(batch(0, torch.float32, (1, 256))).dtype == torch.bfloat16
            sent.append(sum(sum(nbytes) for _, nbytes in log))
        assert sent[0] / sent[1] == (256 + 4) / 512

    ranks(2, body)


def test_a_number_from_the_gradient_of_a_subclass_is_the_wholes(ranks):
    def body():
        model, plain = extended_twins(SendsItself)
        shard_blocks(model)
        for step in range(2):
            backward_both(model, plain, step)
            ours, theirs = (each.first.weight.grad.norm().item() for each in (model, plain))
            assert ours == pytest.approx(theirs, rel=1e-9)

    ranks(2, body)


def subclass_twins(mesh, subclass=SendsItself):
    model, plain = extended_twins(subclass)
    return shard_blocks(model, mesh), plain


def matrices(model):
    """Of the root, of an inner unit, and one whose shard is empty on most ranks."""
    return [model.first.weight, model.blocks[0].up.weight, model.head.weight]


@check
def a_number_from_a_subclass_is_the_wholes(mesh):
    model, plain = subclass_twins(mesh)
    reads = [torch.norm, torch.sum, torch.std, lambda w: w.data.abs().max(), lambda w: w[0, 1]]
    for ours, theirs in zip(matrices(model), matrices(plain), strict=True):
        for read in reads:
            assert read(ours).item() == pytest.approx(read(theirs).item(), rel=1e-9)


@check
def writes_to_a_subclass_are_kept(mesh):
    writes = [
        lambda w: w.__setitem__(-1, 0),
        lambda w: w.data[:2].zero_(),
        lambda w: w[-1].add_(1),
        lambda w: w.detach()[:, 1:3].mul_(2),
        lambda w: w.view(-1)[3:9].fill_(0.5),
        lambda w: w.copy_(batch(1, shape=w.shape)),
        lambda w: torch._foreach_mul_([w, w[:1]], 0.5),
        nn.init.normal_,
    ]
    model, plain = subclass_twins(mesh)
    for write in writes:
        for each in model, plain:
            torch.manual_seed(1)
            with torch.no_grad():
                for weight in matrices(each):
                    write(weight)
        assert_same_weights(model, plain)
    assert {type(weight._local_tensor) for weight in matrices(model)} == {SendsItself}
    train_both(model, plain, 1, optimizer=lambda params: torch.optim.AdamW(params, foreach=True))


@check
def a_row_of_a_subclass_follows_it_and_so_do_weights_that_are_kept(mesh):
    model, plain = subclass_twins(mesh)
    model.set_reshard_after_backward(False)
    backward_both(model, plain)
    rows = [each.first.weight.data[-1] for each in (model, plain)]
    for each in model, plain:
        each.first.weight.data.mul_(2)
    assert rows[0].tolist() == rows[1].tolist()
    torch.testing.assert_close(model(batch(0)), plain(batch(0)))


@check
def a_number_is_of_the_stored_values_and_not_of_those_that_were_gathered(mesh):
    model, plain = subclass_twins(mesh, Int8Gathered)
    with torch.no_grad():
        model(batch(0))
    assert model.first.weight.norm().item() == pytest.approx(plain.first.weight.norm().item(), 1e-9)


@check
def a_shard_keeps_its_subclass(mesh):
    model, plain = subclass_twins(mesh)
    with pytest.raises(FSDPError, match="shape and class"):
        model.first.weight.data = model.first.weight.data / 2
    twin = copy.deepcopy(model)
    twin.first.weight.data[-1].zero_()
    assert twin.first.weight[-1].norm().item() == 0
    torch.save(model.state_dict(), file := io.BytesIO())
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert type(twin.first.weight._local_tensor) is SendsItself
    for each in model, twin:
        assert_same_weights(each, plain)


test_check = check.on((2,), slow=[(1,), (3,), (2, 2)])
