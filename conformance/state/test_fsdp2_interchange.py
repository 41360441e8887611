"""Checkpoints go both ways between this package and FSDP2 with torch's own helpers."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.utils import merge_fsdp_weights
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard as fsdp2

from fsdp_impl import full_state_dict, load_checkpoint, save_checkpoint
from fsdp_impl.harness.cli import main
from support.state import adamw, assert_same, net, refusal, shard, shards, train


def job(seed, **options):
    """torch's helpers cannot resume a parameter that never had a gradient, so there is none."""
    model = net(seed, scalar=False)  # which FSDP2 refuses
    del model.unused
    model = shard(model, **options) if dist.is_initialized() else model
    return model, adamw(model)


@pytest.fixture(scope="module")
def after_four_steps():
    model, optim = job(0)
    train(model, optim, range(4))
    return model.state_dict()


# How people lay out what torch's helpers return, and what of it is neither model nor optimizer.
LAYOUTS = {
    "usual": (lambda m, o: {"model": m, "optimizer": o}, None),
    "tutorial": (lambda m, o: {"app": {"model": m, "optim": o}, "step": 2}, {"step": 2}),
    "flat": (lambda m, o: {**m, "optimizer": o, "data": {"at": 5}}, {"data": {"at": 5}}),
}


def test_what_fsdp2_saved_resumes_here_on_another_mesh(ranks, tmp_path, after_four_steps):
    def save():
        model, optim = job(0, engine=fsdp2)
        train(model, optim, range(2))
        for name, (lay_out, _) in LAYOUTS.items():
            options = StateDictOptions(flatten_optimizer_state_dict=name == "flat")
            state = lay_out(*get_state_dict(model, optim, options=options))
            dcp.save(state, checkpoint_id=tmp_path / name)

    def resume():
        for name, (_, extra) in LAYOUTS.items():
            model, optim = job(1)
            assert load_checkpoint(tmp_path / name, model) == extra
            assert load_checkpoint(tmp_path / name, model, optim) == extra
            train(model, optim, range(2, 4))
            assert_same(full_state_dict(model), after_four_steps, 1e-12)
        save_checkpoint(tmp_path / "flat", model, optim)

    ranks(2, save)
    ranks(3, resume)
    assert len(list((tmp_path / "flat").iterdir())) == 4  # torch's files went with its checkpoint

    model, optim = job(1)
    stored = torch.load(dcp_file(tmp_path / "usual"))["model"]["a.bias"][:3].numpy().tobytes()
    path = tmp_path / "usual" / "__0_0.distcp"
    path.write_bytes(path.read_bytes().replace(stored, bytes(len(stored))))
    assert "checksum of 'model.a.bias'" in refusal(load_checkpoint, path.parent, model, optim)


def dcp_file(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return folder.with_suffix(".pt")


def test_what_was_saved_here_resumes_under_fsdp2(ranks, tmp_path, after_four_steps):
    def save():
        model, optim = job(0)
        train(model, optim, range(2))
        save_checkpoint(tmp_path / "saved", model, optim, extra={"step": 2})
        return full_state_dict(model)

    def resume():
        model, optim = job(1, engine=fsdp2)
        weights, moments = get_state_dict(model, optim)
        state = {"model": weights, "optim": moments, "extra": None}
        dcp.load(state, checkpoint_id=tmp_path / "saved")
        set_state_dict(model, optim, model_state_dict=weights, optim_state_dict=moments)
        train(model, optim, range(state["extra"]["step"], 4))
        return {name: p.full_tensor() for name, p in model.named_parameters()}

    saved = ranks(3, save)[0]
    for weights in ranks(2, resume):
        assert_same(weights, {name: after_four_steps[name] for name in weights}, 1e-12)
    assert_same(torch.load(dcp_file(tmp_path / "saved"), weights_only=False)["model"], saved)


def test_accelerate_merges_a_checkpoint_of_a_model_alone(ranks, tmp_path):
    def save():
        save_checkpoint(tmp_path / "saved", shard(net()))

    def merge():  # by itself, as accelerate's command does
        merge_fsdp_weights(tmp_path / "saved", tmp_path / "merged")

    ranks(2, save)
    ranks(1, merge)
    assert_same(load_file(tmp_path / "merged/model.safetensors"), net().state_dict())


def test_accelerate_refuses_one_with_an_optimizer_as_it_does_torchs_and_removes_nothing(
    ranks, tmp_path
):
    def save():
        model, optim = job(0)
        train(model, optim, range(1))
        save_checkpoint(tmp_path / "ours", model, optim)
        weights, moments = get_state_dict(model, optim)
        dcp.save({"model": weights, "optim": moments}, checkpoint_id=tmp_path / "torchs")
        return full_state_dict(model)

    def merge():
        for name in "ours", "torchs":
            with pytest.raises(ValueError, match="is invalid, expected"):
                merge_fsdp_weights(tmp_path / name, tmp_path / "merged", remove_checkpoint_dir=True)

    saved = ranks(2, save)[0]
    ranks(1, merge)
    assert not list((tmp_path / "merged").iterdir())
    assert main(["export", str(tmp_path / "ours"), str(tmp_path / "merged")]) == 0
    del saved["head.weight"]  # which is tied, and stored once
    assert_same(load_file(tmp_path / "merged/model.safetensors"), saved)


def test_torchs_helpers_work_on_our_modules(ranks):
    def run():
        model, optim = job(0)
        train(model, optim, range(2))
        others = []
        for options in ({}, {"full_state_dict": True}):
            options = StateDictOptions(**options)
            weights, moments = get_state_dict(model, optim, options=options)
            others.append(job(1))
            state = copy.deepcopy({"model_state_dict": weights, "optim_state_dict": moments})
            set_state_dict(*others[-1], **state, options=options)
        for each in (*others, (model, optim)):
            train(*each, range(2, 4))
        for other in others:
            assert_same(shards(*other), shards(model, optim))

    ranks(2, run)


@pytest.mark.parametrize("stages", [False, True], ids=["by default", "with torch's stager"])
def test_torch_saves_in_the_background_while_training_goes_on(
    ranks, tmp_path, after_four_steps, stages
):
    def body():
        model, optim = job(0)
        train(model, optim, range(2))
        state = LAYOUTS["usual"][0](*get_state_dict(model, optim))
        stager = DefaultStager(StagingOptions(False, False, False, False)) if stages else None
        group = dist.new_group(backend="gloo")
        saving = dcp.async_save(
            state, checkpoint_id=tmp_path, process_group=group, async_stager=stager
        )
        train(model, optim, range(2, 5))
        saving.result()
        dist.barrier()
        model, optim = job(1)
        load_checkpoint(tmp_path, model, optim)
        train(model, optim, range(2, 4))
        assert_same(full_state_dict(model), after_four_steps, 1e-12)

    ranks(2, body)
