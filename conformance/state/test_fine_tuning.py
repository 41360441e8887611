"""Master weights, exports in another dtype, and checkpoints without the frozen weights."""

import copy
import itertools
import json
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import Shard

from fsdp_impl import (
    CPUOffloadPolicy,
    MixedPrecision,
    auto_shard,
    export_safetensors,
    full_state_dict,
    load_checkpoint,
    optim_state_dict,
    save_checkpoint,
)
from fsdp_impl.harness.cli import main
from fsdp_impl.integrations.trainer import Trainer
from support.checks import Checks
from support.engine import Stack, batch, seeded, sgd
from support.huggingface_models import build
from support.huggingface_training import arguments, train, trainer_for
from support.state import assert_same, net, refusal, shard, shards, shared_folder

BF16 = torch.bfloat16
checks = Checks()


@contextmanager
def advice():
    """The warnings that name master weights."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (found := [])
    found += [each for each in caught if "master_dtype=torch.float32" in str(each.message)]


def partly_frozen():
    model = seeded(Stack).to(BF16)
    model.first = nn.Sequential(model.first.requires_grad_(False), nn.BatchNorm1d(7, dtype=BF16))
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def step(model, optimizer):
    model(batch(0, BF16)).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@checks
def masters_add_up_the_gradients_of_the_model_as_it_was(mesh):
    exact = MixedPrecision(reduce_dtype=torch.float64)  # of equal gradients, the mean is each
    for options in ({}, {"offload_policy": CPUOffloadPolicy()}):
        model, plain, calls = partly_frozen(), partly_frozen(), []
        model.head.weight.note = "kept"
        model.head.weight.register_hook(lambda grad, calls=calls: calls.append(grad.dtype))
        auto_shard(model, mesh=mesh, master_dtype=torch.float32, mp_policy=exact, **options)
        masters = {
            n: p.detach().float() if p.requires_grad else p for n, p in plain.named_parameters()
        }
        for _ in range(3):
            step(model, sgd(model.parameters()))
            plain(batch(0, BF16)).float().square().mean().backward()
            for name, param in plain.named_parameters():
                if param.requires_grad:
                    param.data.copy_(masters[name].sub_(param.grad.float(), alpha=0.05))
            plain.zero_grad()
        state = full_state_dict(model)
        assert_same({name: state[name] for name in masters}, masters, 1e-7)
        assert (model.head.weight.note, calls) == ("kept", [torch.float32] * 3)
        assert model.blocks[1].up.weight is model.blocks[0].up.weight


@checks
def masters_get_every_digit_of_the_files(mesh):
    with shared_folder() as folder:
        wide = seeded(Stack).state_dict()
        if dist.get_rank() == 0:
            save_file({n: t.cpu() for n, t in wide.items()}, folder / "model.safetensors")
        dist.barrier()
        with torch.device("meta"):
            model = Stack().to(BF16)
        model.first.requires_grad_(False)
        auto_shard(model, mesh=mesh, weights=folder, master_dtype=torch.float32)
        expected = {n: t.to(BF16) if n.startswith("first") else t for n, t in wide.items()}
        assert_same(full_state_dict(model), expected)
        assert torch.equal(model(batch(0, BF16)), seeded(Stack).to(BF16)(batch(0, BF16)))


@checks
def a_weight_that_is_unfrozen_assigned_or_cast_later_has_a_master_too(mesh):
    def start(frozen=False):
        model = seeded(Stack).to(BF16)
        model.blocks[0].requires_grad_(not frozen)
        auto_shard(model, mesh=mesh, master_dtype=torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        model(batch(0, BF16)).sum().backward()
        optimizer.zero_grad()
        return model, optimizer

    def finish(model, optimizer):
        step(model, optimizer)
        return full_state_dict(model), optim_state_dict(model, optimizer)

    def assign(model):
        model.load_state_dict(seeded(Stack).to(BF16).state_dict(), assign=True)

    def cast(model):
        assert model.to(BF16).state_dict()["head.weight"].dtype == BF16

    expected = finish(*(usual := start()))
    for frozen, change in ((True, nn.Module.requires_grad_), (False, assign), (False, cast)):
        model, optimizer = start(frozen)
        change(model)
        assert_same(finish(model, optimizer), expected)
    model, optimizer = start(frozen=True)
    with shared_folder() as folder:
        save_checkpoint(folder / "saved", *usual)
        load_checkpoint(folder / "saved", model.requires_grad_(), optimizer)
    assert_same(finish(model, optimizer), finish(*usual))


@checks
def a_bad_master_dtype_changes_nothing(mesh):
    model, odd = Stack(), dist.get_rank() == 1
    for dtype, message in [("float32", "master_dtype must be"), (torch.float64, "ranks disagree")]:
        assert message in refusal(auto_shard, model, mesh=mesh, master_dtype=dtype if odd else None)
    assert type(model.blocks[0]).__name__ == "Block"


@checks
def half_precision_shards_under_a_policy_warn_once(mesh):
    policy = {"mp_policy": MixedPrecision(BF16)}
    for options, count in [(policy, 1), ({**policy, "master_dtype": torch.float32}, 0), ({}, 0)]:
        with advice() as found:
            model = auto_shard(seeded(Stack).to(BF16), mesh=mesh, **options)
            for _ in range(3):
                step(model, sgd(model.parameters()))
        assert len(found) == count


@checks
def the_trainer_warns_or_moves_every_weight(mesh):
    def run(**sharding):
        model = build("llama").to(BF16)
        before = copy.deepcopy(model).lm_head.weight.cpu()
        with advice() as found, shared_folder() as folder:
            args = arguments(folder, bf16=True, learning_rate=1e-5, max_steps=2)
            train(trainer_for(Trainer, model, args, sharding=sharding))
        return len(found), full_state_dict(model)["lm_head.weight"].ne(before).float().mean()

    (warned, moved), (with_masters, moved_with_masters) = run(), run(master_dtype=torch.float32)
    assert (warned, with_masters) == (1, 0)
    assert moved < 0.5 and moved_with_masters > 0.99


@checks
def the_trainer_gives_no_owners_to_an_optimizer_that_it_does_not_know(mesh):
    class Clipping(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            group, params = (
                self.param_groups[0],
                [p for g in self.param_groups for p in g["params"]],
            )
            group["step"] = group.get("step", 0) + 1
            norm = sum(param.grad.square().sum() for param in params).sqrt()
            for param in params:
                param.sub_(param.grad / (norm if group["step"] > 3 else 1), alpha=group["lr"])

    def run(kind):
        with shared_folder() as folder:
            args = arguments(folder, max_steps=5, max_grad_norm=0.0)
            optimizer = Clipping, {"defaults": {"lr": 0.1}}
            trainer = trainer_for(kind, build("llama"), args, optimizer_cls_and_kwargs=optimizer)
            train(trainer)
        return trainer.model

    with pytest.warns(UserWarning, match="steps on the sharded tensors.*per_tensor=True"):
        ours = full_state_dict(run(Trainer))
    assert_same(ours, run(hf.Trainer).state_dict(), 1e-5)


@checks
def an_export_is_cast_and_says_so(mesh):
    with shared_folder() as folder:
        model, expected = auto_shard(build("clip"), mesh=mesh), build("clip").to(BF16)
        export_safetensors(model, folder / "live", dtype=BF16)
        save_checkpoint(folder / "saved", model)
        if dist.get_rank() == 0:
            options = ["--dtype", "bfloat16", "--max-file-size", "1e308"]
            assert main(["export", str(folder / "saved"), str(folder / "later"), *options]) == 0
            for made in (folder / "live", folder / "later"):
                assert_same(load_file(made / "model.safetensors"), expected.state_dict())
                assert json.loads((made / "config.json").read_text())["dtype"] == "bfloat16"
                loaded = hf.CLIPModel.from_pretrained(made)
                assert {param.dtype for param in loaded.parameters()} == {BF16}


@checks
def an_export_keeps_integers_and_refuses_to_overflow(mesh):
    with shared_folder() as folder:
        model = shard(net(), mesh)
        export_safetensors(model, folder, dtype=torch.float16)
        with torch.no_grad():
            model.scale.fill_(1e6)
        assert "too large" in refusal(export_safetensors, model, folder, dtype=torch.float16)
        assert "dtype must be" in refusal(export_safetensors, model, folder, dtype="half")
        found = load_file(folder / "model.safetensors")
        assert_same(found["scale"], torch.tensor(1.5, dtype=torch.float16))
        assert found["calls"].dtype == torch.long


@checks
def frozen_weights_are_left_out_and_left_alone(mesh):
    with shared_folder() as folder:
        saved = shard(net(), mesh)
        saved.calls += 3
        save_checkpoint(folder / "ours", saved, ignore_frozen_params=True)
        save_checkpoint(folder / "whole", saved)
        state = get_model_state_dict(saved, options=StateDictOptions(ignore_frozen_params=True))
        dcp.save({"model": state}, checkpoint_id=folder / "torch")
        keys = dcp.FileSystemReader(folder / "ours").read_metadata().state_dict_metadata
        assert "model.a.weight" in keys and "model.frozen.weight" not in keys
        for name in ("ours", "whole", "torch"):
            model = shard(net(1), mesh)
            own = {key: value for key, value in shards(model).items() if "frozen" in key}
            options = {"check_frozen_params": False} if name == "ours" else {}
            load_checkpoint(folder / name, model, ignore_frozen_params=name != "ours", **options)
            assert_same(shards(model), shards(saved) | own)
        assert "nothing was saved" in refusal(load_checkpoint, folder / "torch", model)
        with torch.device("meta"):
            empty = net()
        assert "no values yet" in refusal(load_checkpoint, folder / "ours", shard(empty, mesh))
        assert empty.a.weight.is_meta
        assert main(["export", str(folder / "ours"), str(folder / "out")]) != 0
        assert not (folder / "out").exists()


@checks
def what_was_saved_without_its_base_loads_only_on_that_base(mesh):
    def on_base(change=lambda weight: None, dtype=torch.float64, **options):
        model = net(1).to(dtype)
        model.frozen.load_state_dict(net().frozen.state_dict())
        with torch.no_grad():
            change(model.frozen.weight)
        return shard(model, mesh, **options)

    others = [
        lambda weight: weight[4, 2].add_(1e-3),
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: weight.copy_(weight.T.clone()),
        lambda weight: weight.neg_(),
        lambda weight: weight[0, 0].fill_(torch.nan),
    ]
    with shared_folder() as folder:
        save_checkpoint(folder, shard(net(), mesh), ignore_frozen_params=True)
        for change, ignore in itertools.product(others, (False, True)):
            before = shards(model := on_base(change))["a.weight"]
            message = refusal(load_checkpoint, folder, model, ignore_frozen_params=ignore)
            assert "'frozen.weight' had other values" in message
            assert_same(shards(model)["a.weight"], before)
        assert "other values" in refusal(load_checkpoint, folder, on_base(others[1], BF16))
        by_column = on_base(shard_placement_fn=lambda param: Shard(param.ndim - 1))
        for model in (on_base(), on_base(dtype=BF16), by_column, net()):
            load_checkpoint(folder, model)
            found = full_state_dict(model)["a.weight"]
            assert_same(found, net().a.weight.detach().to(found.dtype))


test_on_a_mesh = checks.on((2,), slow=[(2, 2)])


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_an_export_keeps_in_float32_what_from_pretrained_keeps(tmp_path, dtype):
    build("t5").save_pretrained(tmp_path / "wide")
    export_safetensors(build("t5"), tmp_path / "cast", dtype=dtype)
    expected = hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "wide", dtype=dtype)
    found = load_file(tmp_path / "cast" / "model.safetensors")
    assert_same(found, {name: expected.state_dict()[name] for name in found})
