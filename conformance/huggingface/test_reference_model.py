"""A Trainer's `ref_model`, which TRL prepares and mixes with the model, is sharded alike."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from fsdp_impl import CPUOffloadPolicy, MixedPrecision, auto_shard
from fsdp_impl.integrations.trainer import Trainer
from support.huggingface_models import build, tokens
from support.huggingface_training import arguments


def test_it_takes_the_models_options_and_keeps_its_own_weights(ranks, tmp_path):
    def body():
        names = ("replicate", "shard")
        mesh = init_device_mesh(torch.get_default_device().type, (2, 1), mesh_dim_names=names)
        options = {
            "mesh": mesh,
            "mp_policy": MixedPrecision(torch.bfloat16),
            "offload_policy": CPUOffloadPolicy(),
        }
        sharding = options | {"weights": tmp_path}
        for trainer in (
            Trainer(build("llama"), arguments(tmp_path), sharding=sharding),
            Trainer(auto_shard(build("llama"), **options), arguments(tmp_path)),
        ):
            trainer.ref_model, other = (build("llama", initializer_range=0.5) for _ in range(2))
            for model in (trainer.ref_model, other):
                trainer.accelerator.prepare_model(model, evaluation_mode=True)
            assert not any(isinstance(param, DTensor) for param in other.parameters())
            for own, param in zip(
                trainer.ref_model.parameters(), trainer.model.parameters(), strict=True
            ):
                assert (own.device_mesh, own.device) == (mesh, param.device)
            with torch.no_grad():
                logits = trainer.ref_model(tokens(0, 2, 3)).logits
            assert logits.dtype == torch.bfloat16
            for own, plain in zip(trainer.ref_model.parameters(), other.parameters(), strict=True):
                assert torch.equal(own.to_local().cpu(), plain.cpu())  # this mesh only replicates

    build("llama").save_pretrained(tmp_path)
    ranks(2, body)
