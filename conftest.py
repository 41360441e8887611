"""The `--device` option, and the `ranks` fixture that honours it."""

import os

import pytest
import torch

from fsdp_impl.harness.ranks import rank_outcomes, run_ranks


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=("cpu", "cuda"), default="cpu", help="where the tests' ranks compute"
    )


def pytest_configure(config):
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")


class Ranks:
    """`ranks(world, fn, *args)` is `run_ranks` and `ranks.outcomes(...)` is `rank_outcomes`."""

    def __init__(self, device):
        self.device = device
        # For tests that wait it out. Loading CUDA's libraries must not use it up.
        self.short_timeout = 20 if device == "cuda" else 4

    def __call__(self, world, fn, /, *args, **kwargs):
        return run_ranks(self._on_device(fn), world, *args, device=self.device, **kwargs)

    def outcomes(self, world, fn, /, *args, **kwargs):
        return rank_outcomes(self._on_device(fn), world, *args, device=self.device, **kwargs)

    def _on_device(self, fn):
        def on_this_card(*args, **kwargs):
            torch.set_default_device(torch.device("cuda", torch.cuda.current_device()))
            # Tests compare bits, and measure their bounds in true float32.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.backends.cudnn.allow_tf32 = False
            return fn(*args, **kwargs)

        return on_this_card if self.device == "cuda" else fn


@pytest.fixture(scope="session")
def ranks(request):
    return Ranks(request.config.getoption("--device"))
