"""The `--device` option, and the `ranks` fixture that honours it."""

import os

import pytest
import torch

from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.ranks import rank_outcomes, run_ranks, shared_card
from gpu_suite.stages import USUAL_MOST_RANKS
from simulator.build import NoCompiler, plug_in
from simulator.findings import Findings
from simulator.libraries import pass_for_a_gpu
from support import wires

# By mark, the devices on which a test says something.
_RUNS_ON = {
    "cpu_only": {"cpu"},
    "device_only": {"sim", "cuda"},
    "sim_only": {"sim"},
    "inductor": {"cpu", "cuda"},
}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "sim", "cuda"),
        default="cpu",
        help="where the tests' ranks compute; sim is the simulated accelerator",
    )
    parser.addoption(
        "--if-buildable",
        action="store_true",
        help="with --device sim and no compiler, say so and succeed, unless CI is set",
    )


def pytest_configure(config):
    device = config.getoption("--device")
    if device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")
    if device == "sim":
        try:
            plug_in()
        except NoCompiler as error:
            if os.environ.get("CI") or not config.getoption("--if-buildable"):
                raise pytest.UsageError(str(error)) from None
            pytest.exit(f"LEFT OUT: every test of a GPU's path, because {error}", returncode=0)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Probe before the workers start, which inherit the result."""
    device = config.getoption("--device")
    if device != "cpu" and devices.count(device) < USUAL_MOST_RANKS:
        shared_card(device)


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")

    def applies(item):
        return all(device in _RUNS_ON.get(mark.name, {device}) for mark in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


class Ranks:
    """`ranks(world, fn, *args)` is `run_ranks` and `ranks.outcomes(...)` is `rank_outcomes`."""

    def __init__(self, device):
        self.device = device
        # For tests that wait it out. Loading CUDA's libraries must not use it up.
        self.short_timeout = 20 if device == "cuda" else 4

    def native(self, most):
        """As many ranks, up to `most`, as get the device's own backend."""
        cards = most if self.device == "cpu" else devices.count(self.device)
        return cards if cards < most and shared_card(self.device).backend == "gloo" else most

    def __call__(self, world, fn, /, *args, **kwargs):
        return run_ranks(self._on_device(fn), world, *args, device=self.device, **kwargs)

    def outcomes(self, world, fn, /, *args, **kwargs):
        return rank_outcomes(self._on_device(fn), world, *args, device=self.device, **kwargs)

    def _on_device(self, fn):
        device = self.device

        def on_this_rank(*args, **kwargs):
            wires.use(wire=wires.WatchedWire)
            if device != "cpu":
                card = torch.device(device, torch.accelerator.current_device_index())
                torch.set_default_device(card)
                devices.make_deterministic(device)
            if device == "sim":
                pass_for_a_gpu()
            return fn(*args, **kwargs)

        return on_this_rank


@pytest.fixture(scope="session")
def ranks(request):
    if request.config.getoption("--device") == "sim":
        pass_for_a_gpu()
    return Ranks(request.config.getoption("--device"))


@pytest.fixture(scope="session", autouse=True)
def findings(tmp_path_factory):
    return Findings(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def the_simulated_device_finds_nothing(findings):
    yield
    if found := findings.take():
        pytest.fail("\n".join(dict.fromkeys(found)), pytrace=False)
