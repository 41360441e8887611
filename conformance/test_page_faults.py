"""On the CPU, a step does not fault its buffers in page by page. These count, and time nothing."""

import platform
import resource
from pathlib import Path
from statistics import median

import pytest
import torch

from fsdp_impl.comm import buffers
from fsdp_impl.harness.engines import FsdpImpl
from perf.contenders import Contender
from perf.workloads import mlps

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap"),
]


def faults_in(action):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    action()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_later_steps_run_on_the_pages_of_earlier_ones(ranks):
    def count():
        torch.empty(5 << 20, dtype=torch.uint8)  # from now on, such blocks come from the heap
        earlier = [torch.empty(1 << 20, dtype=torch.uint8) for _ in range(40)]
        training = Contender(FsdpImpl).start(mlps(width=256, units=8), "cpu")
        del earlier  # a hole, as sharding a model leaves
        return median([faults_in(training.step) for _ in range(14)][5:])

    pages_of_weights = (16 << 20) // resource.getpagesize()
    assert max(ranks(2, count)) < pages_of_weights / 20


@pytest.mark.parametrize("tuned_by_user", [False, True])
def test_freed_memory_is_kept_unless_the_user_tunes_malloc(ranks, monkeypatch, tuned_by_user):
    def count():
        buffers.empty(1, torch.float32, torch.device("cpu"))
        return [faults_in(lambda: [bytearray(4 << 20) for _ in range(32)]) for _ in range(3)]

    if tuned_by_user:
        monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "131072")
    [(first, _, last)] = ranks(1, count)
    assert (last > first / 2) == tuned_by_user


@pytest.mark.skipif(
    not HUGE_PAGES.exists() or "[madvise]" not in HUGE_PAGES.read_text(),
    reason="the kernel takes no advice on huge pages",
)
def test_a_buffer_too_large_for_the_heap_may_have_huge_pages(ranks):
    """Whether it gets them depends on what the kernel has free, so this reads the advice."""

    def is_advised(tensor):
        middle, inside = tensor.data_ptr() + tensor.nbytes // 2, False
        for line in Path("/proc/self/smaps").read_text().splitlines():
            first, *rest = line.split()
            if not first.endswith(":"):
                start, end = (int(address, 16) for address in first.split("-"))
                inside = start <= middle < end
            elif inside and first == "VmFlags:":
                return "hg" in rest

    def compare():
        size, cpu = 16 << 20, torch.device("cpu")
        return is_advised(torch.empty(size)), is_advised(buffers.empty(size, torch.float32, cpu))

    assert ranks(1, compare) == [(False, True)]
