"""All that a script does besides its training step, beside FSDP2."""

import os
import pkgutil
import socket
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import pytest

from fsdp_impl.harness import commands
from perf.everyday import JOBS, SIZES, SMALL, measure, speed_ups, summary

pytestmark = pytest.mark.cpu_only


def judge(figures, results):
    """`results` has a goal for each job, and its speed-ups by size."""
    behind = []
    for job, (goal, by_size) in results.items():
        ratios = {size: summary(each) for size, each in by_size.items()}
        cells = {size: f"{ratios[size]}" if size in ratios else "" for size in SIZES}
        figures.add("everyday", job, cells | {"goal": f"{goal}"})
        behind += [f"{job}, {size}" for size, ratio in ratios.items() if ratio.high < goal]
    assert behind == []


def test_everyday_jobs(rig, figures, tmp_path, pytestconfig):
    pytest.importorskip("transformers")
    pytest.importorskip("fsdp_impl.integrations.trainer")
    names = [
        name for name in JOBS if any(w in name for w in pytestconfig.getoption("--job") or [""])
    ]
    found = {size: measure(rig, size, names, tmp_path) for size in SIZES}
    judge(figures, {job: (JOBS[job].goal, {s: found[s][job] for s in SIZES}) for job in names})


def test_everyday_commands(rig, figures):
    environ = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
        # With bytecode, as after an installation, wherever the checkout has none.
        "PYTHONDONTWRITEBYTECODE": "",
    }

    def python(*arguments):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], env=environ, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return time.perf_counter() - start

    torchrun = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={rig.world}"
    script = Path(__file__).with_name("everyday_script.py")
    names = cycle(m.name for m in pkgutil.iter_modules(commands.__path__) if m.name[0] != "_")
    pairs = {
        "a command's --help, beside importing FSDP2": (
            lambda: python("-m", "fsdp_impl", next(names), "--help"),
            lambda: python("-c", "import torch.distributed.fsdp"),
        ),
        "a script of ten steps under run": (
            lambda: python(*torchrun, "-m", "fsdp_impl", "run", script),
            lambda: python(*torchrun, script),
        ),
    }
    python("-c", "import fsdp_impl.harness.cli")
    judge(figures, {job: (1.0, {SMALL: speed_ups(pairs[job], 1.0, rig.effort)}) for job in pairs})
