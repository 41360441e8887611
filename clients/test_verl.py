"""verl's FSDP2 engine, under its supervised trainer: in plain ranks, and in Ray's workers."""

import importlib
import json
import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import pandas
import pytest
import torch

from clients import jobs
from clients.jobs import FP32, Job, assert_matches_fsdp2, assert_trains_as_on_fsdp2
from clients.scripts.corpus import sums
from support import hosts

pytestmark = pytest.mark.cpu_only

ON_CPU = {"VERL_USE_EXTERNAL_MODULES": "clients.verl_on_cpu", "VERL_ENGINE_DEVICE": "cuda"}
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}<s> {{ message.content }} "
    "{% else %}is {{ message.content }} </s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}is {% endif %}"
)


@pytest.fixture
def overrides(tmp_path, pretrained):
    def make(*more, **config):
        model = pretrained(**config)
        (model / "chat_template.jinja").write_text(TEMPLATE)
        chats = [
            [
                {"role": "user", "content": row["prompt"].removesuffix(" is")},
                {"role": "assistant", "content": row["chosen"].strip()},
            ]
            for row in sums(48)
        ]
        pandas.DataFrame({"messages": chats}).to_parquet(data := tmp_path / "sums.parquet")
        return [
            *(f"model.path='{model}'", "+model.override_config.attn_implementation=sdpa"),
            *(f"data.train_files='{data}'", f"data.val_files='{data}'", "data.val_max_samples=12"),
            *("data.train_batch_size=12", "data.num_workers=0", "data.max_token_len_per_gpu=24"),
            *("engine.strategy=fsdp2", "engine.use_torch_compile=false", "engine.dtype=float32"),
            "+engine.mixed_precision={param_dtype:fp32}",
            *("optim.lr=0.01", "optim.clip_grad=0.5", "optim.override_optimizer_config={eps:1e-4}"),
            *("trainer.total_training_steps=4", "trainer.save_freq=2", "trainer.test_freq=2"),
            *("trainer.logger=[file]", "trainer.device=cpu", *more),
        ]

    return make


@pytest.fixture
def job(ranks, tmp_path, overrides):
    for name in "clients.verl_on_cpu", "verl.trainer.sft_trainer":  # once, and not in every rank
        importlib.import_module(name)

    def make(*more, world=2, **config):
        environ = ON_CPU | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # read, and not used
        return Job(ranks, tmp_path, "verl_sft.py", overrides(*more, **config), environ, world)

    return make


@pytest.mark.parametrize("no_sync", [False, True])
def test_it_trains_and_resumes_as_on_fsdp2(job, no_sync):
    assert_matches_fsdp2(job(f"engine.use_no_sync_for_gradient_accumulation={no_sync}"))


OPTIONS = {
    "lora": ["model.lora_rank=2"],
    "merged lora": ["model.lora_rank=2", "model.lora.merge=true"],
    "offload policy": ["engine.offload_policy=true"],
    "moved between steps": ["engine.param_offload=true", "engine.optimizer_offload=true"],
    "left whole": ["engine.reshard_after_forward=false"],
    "fused loss": ["model.use_fused_kernels=true", "model.fused_kernel_options.impl_backend=torch"],
    "tiled mlp": ["model.tiled_mlp.enabled=true"],
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(job, name):
    assert_trains_as_on_fsdp2(job(*OPTIONS[name]))


def test_tied_weights_on_two_replicas(job):
    assert_trains_as_on_fsdp2(job("engine.fsdp_size=2", world=4, tie_word_embeddings=True))


def test_install_reaches_the_workers_of_a_running_ray_cluster(tmp_path, overrides):
    """On a host of its own, from which nothing that Ray may look for can be reached."""
    if reason := hosts.why_not():
        pytest.skip(f"LEFT OUT: {reason}")
    arguments = overrides("trainer.n_gpus_per_node=2", "trainer.save_freq=-1")
    path = os.pathsep.join(filter(None, [str(jobs.HERE.parent), os.environ.get("PYTHONPATH")]))
    environ = os.environ | ON_CPU | {"PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
    environ |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    # Ray's processes then end with the script, however that ends.
    contained = ["unshare", "--pid", "--kill-child", "--mount-proc", sys.executable]
    losses, printed = {}, {}
    with hosts.hosts(1) as [host], TemporaryDirectory(dir="/tmp") as environ["RAY_TMPDIR"]:
        for engine in "fsdp2", "fsdp_impl":
            environ["VERL_FILE_LOGGER_PATH"] = str(log := tmp_path / f"{engine}.jsonl")
            command = [*host.prefix, *contained, jobs.SCRIPTS / "verl_on_ray.py", engine]
            command += [*arguments, f"trainer.default_local_dir='{tmp_path / engine}'"]
            done = subprocess.run(
                command, env=environ, cwd=tmp_path, capture_output=True, text=True, timeout=280
            )
            printed[engine] = done.stdout + done.stderr
            assert done.returncode == 0, printed[engine]
            lines = map(json.loads, log.read_text().splitlines())
            losses[engine] = [line["data"].get("train/loss", 0.0) for line in lines]
    assert "fsdp_impl runs" not in printed["fsdp2"], "being installed must switch nothing"
    assert "fsdp_impl runs LlamaForCausalLM" in printed["fsdp_impl"]
    assert "LlamaForCausalLM, step 2: " in printed["fsdp_impl"]
    assert len(losses["fsdp2"]) >= 4
    torch.testing.assert_close(losses["fsdp_impl"], losses["fsdp2"], **FP32)
