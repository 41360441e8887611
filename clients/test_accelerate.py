"""A loop on accelerate, with an FSDP2 config."""

import socket

import pytest
import yaml

from clients.jobs import FP32, Job, assert_matches_fsdp2, assert_rounds_like_fsdp2, assert_same

USUAL = {
    "fsdp_version": 2,
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_reshard_after_forward": True,
    "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    "fsdp_cpu_ram_efficient_loading": False,
}
FULL = {"fsdp_state_dict_type": "FULL_STATE_DICT"}
ON_META = {"fsdp_cpu_ram_efficient_loading": True}
TIED = {"tie_word_embeddings": True}


@pytest.fixture
def job(ranks, tmp_path, pretrained):
    def make(config=(), model=(), precision="no", world=2):
        """`accelerate launch` hands a config to its ranks in these variables."""
        environ = {name.upper(): str(value) for name, value in (USUAL | dict(config)).items()}
        environ |= {"ACCELERATE_USE_FSDP": "true", "ACCELERATE_MIXED_PRECISION": precision}
        arguments = ["--model", pretrained(**dict(model))]
        return Job(ranks, tmp_path, "accelerate_loop.py", arguments, environ, world)

    return make


CHECKPOINTED = {"fsdp_activation_checkpointing": True}
CASES = {
    "sharded state, on meta, checkpointed": {"config": ON_META | CHECKPOINTED, "world": 3},
    "full state, on meta, tied": {"config": ON_META | FULL, "model": TIED},
    "dropout, no resharding": {
        "config": {"fsdp_reshard_after_forward": False},
        "model": {"name": "gpt2"},
    },
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_trains_saves_and_resumes_as_on_fsdp2(job, case):
    assert_matches_fsdp2(job(**case))


@pytest.mark.device_only  # FSDP2 pins memory
def test_it_offloads_as_on_fsdp2(job):
    assert_matches_fsdp2(job({"fsdp_offload_params": True} | ON_META | FULL))


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.device_only)])
def test_half_precision(job, precision):
    assert_rounds_like_fsdp2(job(CHECKPOINTED, TIED, precision), job(CHECKPOINTED, TIED))


@pytest.mark.cpu_only
def test_accelerate_launch_gives_what_ddp_gives(job, tmp_path):
    job = job()
    job.environ = {}
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "num_processes": 2,
        "mixed_precision": "no",
        "fsdp_config": USUAL | ON_META,
    }
    (file := tmp_path / "fsdp2.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free.getsockname()[1]]
    launched = job.launch("accelerate", "launch", "--config_file", file, *address)
    assert_same(launched, job.run("ddp"), **FP32)
