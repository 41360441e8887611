"""The devices that the harness's ranks compute on: the CPU, or torch's accelerator."""

import os

import torch
import torch.distributed as dist

from fsdp_impl.harness.errors import UsageError


def accelerator() -> str | None:
    """The type of this machine's accelerator, such as "cuda", if ranks can train on it."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None or device.type == "mps" else device.type


def check_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("device cuda was asked for, but torch finds no GPU")
    if device not in ("cpu", "cuda", accelerator()):
        raise UsageError(f"unknown device {device!r}: choose cpu or {accelerator() or 'cuda'}")


def count(device: str) -> int:
    return torch.get_device_module(device).device_count()


def backend(device: str) -> str:
    """The device's own, such as NCCL."""
    return dist.get_default_backend_for_device(device)


def take_card(device: str, index: int) -> None:
    """Make card `index` this process's own."""
    if device != "cpu":
        torch.get_device_module(device).set_device(index)


def make_deterministic(device: str) -> None:
    """Runs are compared bit for bit, and bounds are measured in true float32."""
    if device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.allow_tf32 = False
