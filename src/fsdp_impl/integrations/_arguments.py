"""The `TrainingArguments` that cannot work on a sharded model, and the ranks that they describe."""

import os
from typing import Any

import torch.distributed as dist

from fsdp_impl.errors import FSDPError

_OTHER_ENGINE = "asks for another engine. Leave it out, and give auto_shard's options as sharding="
REFUSED = {
    "fsdp": _OTHER_ENGINE,
    "fsdp_config": _OTHER_ENGINE,
    "deepspeed": _OTHER_ENGINE,
    "parallelism_config": _OTHER_ENGINE,
    "auto_find_batch_size": "would start again on the one rank that ran out of memory, while the "
    "others wait. Set per_device_train_batch_size",
    "save_on_each_node": "would leave each node a part of a checkpoint. Give an output_dir that "
    "all ranks share",
    "use_liger_kernel": "patches the model after it is sharded. Apply the kernels to the model "
    "before giving it to the Trainer",
    "use_vllm": "would send vLLM each rank's shards. Give TRL's own trainer fsdp=True, and start "
    "the script with `-m fsdp_impl run`",
    "ddp_broadcast_buffers": "is DDP's. Here each rank trains with its own buffers, and the first "
    "rank's are evaluated and saved. Leave it out",
}
_LAUNCHER_ENGINES = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")


def refuse_unsupported(args: Any) -> None:
    problems = [f"{name} {why}." for name, why in REFUSED.items() if getattr(args, name, None)]
    problems += [
        f"ACCELERATE_USE_{engine} asks for another engine. Start the script with torchrun."
        for engine in _LAUNCHER_ENGINES
        if os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() in ("1", "true")
    ]
    if args.n_gpu > 1:
        problems.append(
            f"This process sees {args.n_gpu} GPUs. Start one process for each, with torchrun."
        )
    if problems:
        raise FSDPError(" ".join(problems))


def join_ranks(args: Any) -> None:
    """Leave a default process group, whose ranks `args` knows of."""
    started = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
    if args.device.type == "cpu" and int(started) > 1 and not args.use_cpu:
        # With no accelerator and no use_cpu, each process would act as the only one.
        args.use_cpu = True
        vars(args).pop("_setup_devices", None)
    device = args.device  # reading it looks for the other ranks again
    if args.world_size != int(started):
        raise FSDPError(
            f"{started} processes were started, but the TrainingArguments see {args.world_size}. "
            "Start the script with torchrun, and on a machine without GPUs set use_cpu=True."
        )
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
