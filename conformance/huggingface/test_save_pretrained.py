"""The ways in which scripts for FSDP2 call a sharded model's `save_pretrained`."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from fsdp_impl import FSDPError, auto_shard, fully_shard
from support.huggingface_models import build


def test_only_the_first_rank_needs_the_whole_weights(ranks, tmp_path):
    def body():
        model, first = auto_shard(build("llama")), dist.get_rank() == 0
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_model_state_dict(model, options=options)
        assert bool(state) == first
        model.save_pretrained(tmp_path / "empty", state_dict=dict(state))
        model.save_pretrained(tmp_path / "by position", first, dict(state))
        model.save_pretrained(tmp_path / "none", state_dict=dict(state) or None)
        for shards in ({}, {"is_main_process": first}, {"state_dict": model.state_dict()}):
            with pytest.raises(FSDPError, match="needs whole weights"):
                model.save_pretrained(tmp_path / "empty", **shards)
        if first:
            build("llama").save_pretrained(tmp_path / "plain")

    ranks(2, body)
    expected = load_file(tmp_path / "plain/model.safetensors")
    for way in ("empty", "by position", "none"):
        saved = load_file(tmp_path / way / "model.safetensors")
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)


@pytest.mark.parametrize("unit", ["a wrapper", "the blocks"])
def test_a_model_that_is_no_unit_keeps_the_folders_old_weights_too(ranks, tmp_path, unit):
    def body():
        (model := build("llama")).save_pretrained(tmp_path, max_shard_size="10KB")
        dist.barrier()
        old = sorted(tmp_path.iterdir())
        for module in [torch.nn.Sequential(model)] if unit == "a wrapper" else model.model.layers:
            fully_shard(module)
        with pytest.raises(FSDPError, match="needs whole weights"):
            model.save_pretrained(tmp_path)
        assert sorted(tmp_path.iterdir()) == old and len(old) > 3

    ranks(2, body)
