"""Step time, peak memory and bytes sent, measured in the same way for every engine."""

import gc
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp_impl.comm.cpu import links
from fsdp_impl.harness._torch.rehearsal import join_fake_group
from fsdp_impl.harness.ranks import run_ranks
from perf import malloc
from perf.fake_collectives import even_out_fake_collectives
from perf.turns import WARM_UP_STEPS, take_turns
from perf.workloads import mlps


@dataclass(frozen=True)
class Rig:
    """Where measurements are taken: on `world` real ranks, or as one rank of a fake group.

    `effort` scales how long each one goes on.
    """

    device: str = "cpu"
    world: int = 2
    fake: bool = False
    effort: float = 1.0

    @property
    def processes(self):
        return 1 if self.fake else self.world

    def run(self, function, *args):
        """Each real rank's `function(*args)`, from fresh processes."""

        def on_rank():
            if self.fake:
                join_fake_group(self.world)
                even_out_fake_collectives()
            return function(*args)

        return run_ranks(on_rank, self.processes, device=self.device, timeout=500)

    def step_times(self, job, contenders, seconds, **options):
        """By name, the seconds that a whole step took in each round."""

        def prepare(name):
            return {name: contenders[name].start(job, self.device).step}

        preparations = (partial(prepare, name) for name in contenders)
        return self.interleave(*preparations, seconds=seconds, **options)

    def interleave(self, *preparations, seconds, **options):
        """Time the functions that each of `preparations` names, for at least `seconds` in all."""
        return take_turns(self, preparations, seconds * self.effort, **options)

    def peak_memory(self, job, contenders, launches=1, held=True):
        """By name, the largest rank's peak bytes in forward and backward, for each launch.

        Left as it is, glibc's malloc holds on to freed tensors, by an amount that can exceed the
        model and that changes from run to run. With `held`, it is told to give them back.
        """
        count = max(1, round(launches * self.effort))
        return {
            name: [max(self.run(self._peak_of_passes, job, each, held)) for _ in range(count)]
            for name, each in contenders.items()
        }

    def bytes_sent(self, job, contenders):
        """By name, what the busiest rank writes to its sockets in a step, by the kernel's count."""

        def count(contender):
            os.environ[links.SWITCH] = "0"
            training = contender.start(job, self.device)
            training.step()
            return bytes_written_by(training.step)

        by_rank = self.run(lambda: {name: count(each) for name, each in contenders.items()})
        return {name: max(sent[name] for sent in by_rank) for name in contenders}

    def _peak_of_passes(self, job, contender, held):
        if held:
            malloc.return_freed_memory()
        # A tiny model first, so that code and workspaces that load on first use are not counted.
        contender.start(mlps(width=64, units=2), self.device).step()
        meter = _ResidentMemory() if self.device == "cpu" else _DeviceMemory()
        baseline = meter.reset()
        training = contender.start(job, self.device)
        meter.reset()
        for _ in range(WARM_UP_STEPS):
            training.passes()
            training.engine.zero_grad()
        return meter.peak() - baseline


class _ResidentMemory:
    """What the kernel charges the process, so gloo's own copies count too."""

    def reset(self):
        gc.collect()
        malloc.trim()
        Path("/proc/self/clear_refs").write_text("5")
        return _of_this_process("status", "VmRSS") * 1024

    def peak(self):
        return _of_this_process("status", "VmHWM") * 1024


class _DeviceMemory:
    def reset(self):
        gc.collect()
        torch.accelerator.synchronize()
        torch.accelerator.reset_peak_memory_stats()
        return torch.accelerator.memory_allocated()

    def peak(self):
        torch.accelerator.synchronize()
        return torch.accelerator.max_memory_allocated()


def bytes_written_by(action):
    """On a gloo rank: all that `action` sends, headers and control messages included."""
    dist.barrier()
    before = _of_this_process("io", "wchar")
    action()
    dist.barrier()
    return _of_this_process("io", "wchar") - before


def _of_this_process(file, field):
    return int(re.search(rf"^{field}:\s+(\d+)", Path("/proc/self", file).read_text(), re.M)[1])
