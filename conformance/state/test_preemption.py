"""The manual's recipe for a job that is told to end, with data loader workers."""

import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from fsdp_impl import load_checkpoint, save_checkpoint
from support.state import adamw, assert_same, net, shard, train

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.S)
[RECIPE] = [block for block in BLOCKS if "SIGTERM" in block]


def follow_the_recipe(at_step_3, **options):
    model = shard(net())
    optim, data = adamw(model), DataLoader(range(99), None, num_workers=2, **options)

    def train_step(step):
        if step == 3:
            at_step_3()
        train(model, optim, [step])

    names = {"device": "cpu", "model": model, "optim": optim, "data": data, "torch": torch}
    exec(RECIPE, globals() | names | {"train_step": train_step, "save_checkpoint": save_checkpoint})


def assert_saved_after_step_3(path):
    load_checkpoint(path, loaded := net())
    train(plain := net(), adamw(plain), range(4))
    assert_same(loaded.state_dict(), plain.state_dict(), 1e-12)


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_workers_outlive_the_signals_that_their_rank_handles(ranks, tmp_path, method):
    def signal_all():
        """Slurm signals every process. Here one host hears first."""
        workers = multiprocessing.active_children()
        assert len(workers) == 2
        for number in (signal.SIGTERM, signal.SIGUSR1) if dist.get_rank() else ():
            for pid in (*(worker.pid for worker in workers), os.getpid()):
                os.kill(pid, number)
        for worker in workers:
            worker.join(0.2)
            assert worker.is_alive()
        kept.extend(workers)

    def run():
        os.chdir(tmp_path)
        follow_the_recipe(signal_all, multiprocessing_context=method)
        endless = iter(DataLoader(range(9), num_workers=1, persistent_workers=True))
        next(endless)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in multiprocessing.active_children():  # as Python does at its exit
            worker.terminate()
            worker.join()
        assert not any(worker.is_alive() for worker in kept)

    kept = []
    ranks(2, run, timeout=120)
    assert_saved_after_step_3(tmp_path / "run")


def test_other_workers_end_as_ever(ranks):
    def run():
        shard(net())
        batches = iter(DataLoader(range(9), num_workers=1))
        next(batches)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        [worker] = multiprocessing.active_children()
        assert "terminate" not in vars(worker)
        worker.terminate()
        worker.join()
        return worker.exitcode

    assert ranks(1, run, timeout=60) == [0]


def end_torchrun_and_wait():
    heard = threading.Event()
    earlier = signal.signal(signal.SIGTERM, lambda *args: (earlier(*args), heard.set()))
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getppid(), signal.SIGTERM)  # the torchrun that this test has started
    heard.wait()


@pytest.mark.slow
def test_it_saves_when_torchrun_is_told_to_end(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [ROOT, *sys.path])),
    }
    command += ["--local-addr=127.0.0.1", __file__]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.stdout.count("ended by itself") == 2 and "SIGKILL" not in run.stderr, run.stderr
    assert_saved_after_step_3(tmp_path / "run")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    follow_the_recipe(end_torchrun_and_wait, persistent_workers=True)
    print("ended by itself")
