"""Step time, peak memory and bytes sent, measured in the same way for every engine."""

import ctypes
import gc
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp_impl._torch.rehearsal import join_fake_group
from fsdp_impl.harness.ranks import report, run_ranks
from perf.workloads import mlps

WARM_UP_STEPS = 2  # an engine learns its order in the first, and prefetches from the second
FEWEST_ROUNDS = 6  # for a 95% interval
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Rig:
    """Where measurements are taken: on `world` real ranks, or as one rank of a fake group.

    `effort` scales how long each one goes on.
    """

    device: str = "cpu"
    world: int = 2
    fake: bool = False
    effort: float = 1.0

    def run(self, function, *args):
        """Each real rank's `function(*args)`, from fresh processes."""

        def on_rank():
            if self.fake:
                join_fake_group(self.world)
            return function(*args)

        return run_ranks(on_rank, 1 if self.fake else self.world, device=self.device, timeout=500)

    def step_times(self, job, contenders, seconds):
        """By name, the seconds that a whole step took in each round."""

        def prepare():
            return {name: each.start(job, self.device).step for name, each in contenders.items()}

        return self.interleave(prepare, seconds)

    def interleave(self, prepare, seconds):
        """Time the functions that `prepare()` names, in turns, for about `seconds` in all.

        Whatever disturbs the machine then disturbs all alike. A turn lasts as long as the slowest
        rank takes.
        """
        by_rank = self.run(lambda: self._take_turns(prepare(), seconds * self.effort))
        return {
            name: [max(turn) for turn in zip(*(times[name] for times in by_rank), strict=True)]
            for name in by_rank[0]
        }

    def peak_memory(self, job, contenders, launches=1, stock_malloc=False):
        """By name, the largest rank's peak bytes in forward and backward, for each launch.

        Left as it is, glibc's malloc holds on to freed tensors, by an amount that can exceed the
        model and that changes from run to run. So by default it is told to give them back.
        """
        count = max(1, round(launches * self.effort))
        return {
            name: [
                max(self.run(self._peak_of_passes, job, each, stock_malloc)) for _ in range(count)
            ]
            for name, each in contenders.items()
        }

    def bytes_sent(self, job, contenders):
        """By name, what the busiest rank writes to its sockets in a step, by the kernel's count."""

        def count(contender):
            training = contender.start(job, self.device)
            training.step()
            return bytes_written_by(training.step)

        by_rank = self.run(lambda: {name: count(each) for name, each in contenders.items()})
        return {name: max(sent[name] for sent in by_rank) for name in contenders}

    def _take_turns(self, steps, seconds):
        names = list(steps)
        for _ in range(WARM_UP_STEPS):
            round_time = sum(map(self._time, steps.values()))
            report("warming up")
        # Else a full collection, over all the contenders' objects, is charged to one of them.
        gc.collect()
        gc.freeze()
        rounds = torch.tensor(max(FEWEST_ROUNDS, int(seconds / round_time / 2)), device=self.device)
        if not self.fake:
            dist.broadcast(rounds, 0)
        times = {name: [] for name in names}
        for number in range(rounds.item()):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                steps[name]()  # or it is timed on the heap and the caches that another left
                times[name].append(self._time(steps[name]))
            report("measuring")
        return times

    def _time(self, step):
        if not self.fake:
            dist.all_reduce(torch.zeros(1, device=self.device))
        self._synchronize()
        start = time.perf_counter()
        step()
        self._synchronize()
        return time.perf_counter() - start

    def _synchronize(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _peak_of_passes(self, job, contender, stock_malloc):
        if not stock_malloc:
            _glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 16)
        # A tiny model first, so that code and workspaces that load on first use are not counted.
        contender.start(mlps(width=64, units=2), self.device).step()
        meter = _CudaMemory() if self.device == "cuda" else _ResidentMemory()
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
        _glibc("malloc_trim", 0)
        Path("/proc/self/clear_refs").write_text("5")
        return _of_this_process("status", "VmRSS") * 1024

    def peak(self):
        return _of_this_process("status", "VmHWM") * 1024


class _CudaMemory:
    def reset(self):
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def peak(self):
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()


def bytes_written_by(action):
    """On a gloo rank: all that `action` sends, headers and control messages included."""
    dist.barrier()
    before = _of_this_process("io", "wchar")
    action()
    dist.barrier()
    return _of_this_process("io", "wchar") - before


def _glibc(function, *args):
    with suppress(AttributeError):  # other C libraries return large blocks unasked
        getattr(ctypes.CDLL(None), function)(*args)


def _of_this_process(file, field):
    return int(re.search(rf"^{field}:\s+(\d+)", Path("/proc/self", file).read_text(), re.M)[1])
