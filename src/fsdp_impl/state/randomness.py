"""This process's random generators: torch's on the host and the accelerator, Python's, NumPy's."""

import random
from typing import Any

import numpy
import torch


def _accelerator() -> tuple[str, Any] | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else (device.type, torch.get_device_module(device))


def capture() -> dict[str, Any]:
    kind, keys, *rest = numpy.random.get_state()
    state = {
        "cpu": torch.get_rng_state().numpy().tobytes(),
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(keys).tolist(), *rest),
    }
    accelerator = _accelerator()
    # Asking a device that the job never used would create a context on it.
    if accelerator and getattr(accelerator[1], "is_initialized", lambda: True)():
        state[accelerator[0]] = accelerator[1].get_rng_state().numpy().tobytes()
    return state


def common(first: dict[str, Any], last: dict[str, Any]) -> dict[str, Any]:
    """The generators that two ranks ran in step."""
    return {k: v for k, v in first.items() if v == last.get(k)}


def restore(state: dict[str, Any]) -> None:
    def as_tensor(data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    if "cpu" in state:
        torch.set_rng_state(as_tensor(state["cpu"]))
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        numpy.random.set_state(state["numpy"])
    if (accelerator := _accelerator()) and accelerator[0] in state:
        accelerator[1].set_rng_state(as_tensor(state[accelerator[0]]))
