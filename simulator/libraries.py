"""Has libraries that know devices by name take the simulated one for a GPU."""

import os
import sys

import torch

from simulator.plugin import BACKEND, DEVICE


def pass_for_a_gpu():
    """Call it on each rank, once the libraries are imported."""
    if "accelerate" in sys.modules:
        _adapt_accelerate()
    if arguments := sys.modules.get("transformers.training_args"):
        arguments.is_torch_bf16_gpu_available = lambda: True
    if kernels := sys.modules.get("transformers.integrations.hub_kernels"):
        kernels._kernels_kernelize = lambda *args, **kwargs: None  # the Hub has none for it
    if safetensors := sys.modules.get("safetensors.torch"):
        load = safetensors.load_file

        def load_through_host(path, device="cpu", **options):
            with torch.device("cpu"):
                return {name: value.to(device) for name, value in load(path, **options).items()}

        if peft := sys.modules.get("peft.utils.save_and_load"):
            peft.safe_load_file = load_through_host


def _adapt_accelerate():
    import accelerate

    prepare_backend = accelerate.PartialState._prepare_backend

    def on_the_device(state, cpu=False, *args):
        if cpu:
            return prepare_backend(state, cpu, *args)
        state.device = torch.device(DEVICE, int(os.environ["LOCAL_RANK"]))
        return BACKEND, accelerate.DistributedType.MULTI_GPU

    def scaler(distributed_type=None, **options):
        return torch.amp.GradScaler(DEVICE, **options)

    accelerate.PartialState._prepare_backend = on_the_device
    accelerate.accelerator.get_grad_scaler = scaler
