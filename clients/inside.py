"""What a test arranges inside the ranks of a script that knows nothing of it."""

import gc
import json
import os
import socket
import sys
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support.hosts import bytes_sent


def prepare(output):
    if not torch.accelerator.is_available():
        _pass_the_cpu_for_a_gpu()
    watch(output)


def watch(output):
    _record_engines(Path(output))
    if os.environ.get("CLIENTS_COUNT_BYTES") and os.environ["LOCAL_RANK"] == "0":
        _record_bytes_sent(Path(output))


def _pass_the_cpu_for_a_gpu():
    """accelerate turns FSDP on for accelerators alone, and would give DDP a device's index."""
    if os.environ.get("ACCELERATE_USE_FSDP") != "true" and "--fsdp" not in sys.argv:
        os.environ["ACCELERATE_USE_CPU"] = "true"
        return

    def on_the_cpu(state, *_):
        state.device = torch.device("cpu")
        return "gloo", accelerate.DistributedType.MULTI_GPU

    accelerate.PartialState._prepare_backend = on_the_cpu
    torch.Tensor.pin_memory = lambda tensor: tensor  # FSDP2 pins what it offloads
    if "--bf16" in sys.argv:
        import transformers.training_args

        transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def _record_engines(output):
    """At the first optimizer step, write down who made each distributed module of this rank."""

    def record(*_):
        if not (file := output / f"engines-{dist.get_rank()}.json").exists():
            engines = [engine for each in gc.get_objects() if (engine := _engine_of(type(each)))]
            output.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(engines))

    register_optimizer_step_pre_hook(record)


def _record_bytes_sent(output):
    """At each optimizer step, add a line with all that has left this host so far."""

    def record(*_):
        with open(output / f"sent-{socket.gethostname()}.txt", "a") as file:
            print(bytes_sent(), file=file)

    register_optimizer_step_pre_hook(record)


def _engine_of(kind):
    if issubclass(kind, FSDPModule):
        ours = any(base.__module__.startswith("fsdp_impl.") for base in kind.__mro__)
        return "fsdp_impl" if ours else "fsdp2"
    return "ddp" if issubclass(kind, DistributedDataParallel) else None
