"""torchtitan's own trainer, on this engine and then on FSDP2 from the same checkpoint."""

import json
import os
import random
import shutil
import sys

import pytest
import tokenizers
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FSDPModule

import fsdp_impl

COMMON = [
    "--module=clients.titan_on_cpu",
    "--training.steps=4",
    "--training.seq_len=16",
    "--training.local_batch_size=4",
    "--training.mixed_precision_param=float32",
    "--training.disable_cuda_graphs",
    "--optimizer.implementation=foreach",
    "--checkpoint.enable",
    "--checkpoint.interval=2",
    "--debug.seed=0",
]

# FSDP2 takes the default backend's annotated parameters only in later releases of torch.
DEFAULT, FULL, PARTIAL = "spmd_types", "full_dtensor", "partial_dtensor"
ZERO_BUBBLE = {"pipeline_parallel_schedule": "InterleavedZeroBubble"}
RUNS = {
    "llama": ("llama", 2, DEFAULT, {}),
    "llama, tensor": ("llama", 4, DEFAULT, {"tensor_parallel_degree": 2}),
    "llama, tensor, full DTensors": ("llama", 4, FULL, {"tensor_parallel_degree": 2}),
    "llama, pipeline": ("llama", 4, DEFAULT, {"pipeline_parallel_degree": 2}),
    "llama, zero bubble": (
        "llama_recomputing_all",
        4,
        PARTIAL,
        {"pipeline_parallel_degree": 2, **ZERO_BUBBLE},
    ),
    "experts": ("experts", 4, DEFAULT, {"expert_parallel_degree": 2}),
    "experts, tensor": (
        "experts",
        4,
        DEFAULT,
        {"expert_parallel_degree": 2, "tensor_parallel_degree": 2},
    ),
    "experts, pipeline": (
        "experts",
        4,
        PARTIAL,
        {"expert_parallel_degree": 2, "pipeline_parallel_degree": 2},
    ),
}


def write_assets(folder):
    """A tokenizer and a corpus, as arguments."""
    words = [f"w{index}" for index in range(200)]
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    (folder / "corpus").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    draw = random.Random(0)
    lines = (json.dumps({"text": " ".join(draw.choices(words, k=20))}) for _ in range(400))
    (folder / "corpus" / "data.json").write_text("\n".join(lines))
    return [f"--hf_assets_path={folder}", f"--dataloader.dataset_path={folder / 'corpus'}"]


def train(arguments, install):
    """The loss and the gradients' norm of each step."""
    torch.set_default_device(None)
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(dist.get_world_size()))
    if install:
        fsdp_impl.install()
    from torchtitan.config import ConfigManager

    trainer, curves = ConfigManager().parse_args(arguments).build(), {}
    assert all(isinstance(part, fsdp_impl.FSDPModule) == install for part in trainer.model_parts)
    for module in (module for part in trainer.model_parts for module in part.modules()):
        if isinstance(module, FSDPModule) and not install:
            module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum

    def log(step, loss, largest_loss, norm, **_):
        curves[step] = (float(loss), float(norm))

    trainer.metrics_processor.log = log
    trainer.train()
    trainer.close()
    return curves


def weights_and_optimizer_state_in(folder):
    dcp_to_torch_save(folder / "checkpoint" / "step-4", folder / "whole.pt")
    state = torch.load(folder / "whole.pt", weights_only=False)
    return [
        {name: value for name, value in part.items() if isinstance(value, torch.Tensor)}
        for part in (state, state["optimizer"])
    ]


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.version_info < (3, 11), reason="torchtitan needs Python 3.11")
@pytest.mark.parametrize("name", RUNS)
def test_it_trains_as_on_fsdp2(ranks, tmp_path, name):
    config, world, backend, degrees = RUNS[name]
    arguments = [*COMMON, f"--config={config}", *write_assets(tmp_path)]
    arguments += [f"--parallelism.{option}={value}" for option, value in degrees.items()]

    def run(folder, backend, install, resume=None):
        if resume:
            shutil.copytree(*(tmp_path / each / "checkpoint/step-2" for each in (resume, folder)))
        own = [f"--dump_folder={tmp_path / folder}", f"--parallelism.spmd_backend={backend}"]
        options = {"preload": ["clients.titan_on_cpu"], "timeout": 400}
        curves = ranks(world, train, arguments + own, install, **options)[-1]
        assert list(curves) == [1, 2, 3, 4][2 * bool(resume) :]
        return [curves[3], curves[4]], *weights_and_optimizer_state_in(tmp_path / folder)

    ours = run("ours", backend, True)
    if name == "llama, zero bubble":  # where FSDP2 differs from its own other schedules
        arguments = [each for each in arguments if "ZeroBubble" not in each]
    theirs = run("theirs", PARTIAL if backend == DEFAULT else backend, False, resume="ours")
    assert len(ours[1]) > 20 and len(ours[2]) > 40
    if name == "experts, pipeline":  # a run's trial forward counts towards the experts' load
        ours = run("again", backend, True, resume="ours")
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-5)
    for key, moment in theirs[2].items():  # which are too small for the above to say much
        assert (ours[2][key] - moment).norm() <= 2e-5 * moment.norm(), key
    if name == "experts":
        torch.testing.assert_close(run("again", backend, True, resume="ours"), ours, rtol=0, atol=0)
