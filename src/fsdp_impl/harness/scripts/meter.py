"""Measures a rank's peak memory and step times, from the first forward on."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from fsdp_impl.harness.launch import heap


class Meter:
    """On the CPU, memory is what the kernel charges the process, beyond what it has now."""

    def __init__(self, device: str) -> None:
        self.seconds: dict[int, float] = {}  # by step
        self._on_cpu, self._depth = device == "cpu", 0
        self._since: float | None = None
        self._floor: int | None = 0
        self._highest = 0
        if self._on_cpu:
            self._floor = None
            with suppress(OSError):  # not Linux
                if heap.return_freed_memory():
                    self._floor = _reset_resident_peak()

    def start(self) -> None:
        """Only the first call counts: an engine may read the peak too."""
        if self._since is None:
            if not self._on_cpu:
                torch.accelerator.reset_peak_memory_stats()
            elif self._floor is not None:
                _reset_resident_peak()
            self._since = self._now()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around the check's own work, whose time does not count."""
        self._depth += 1
        before = self._now() if self._depth == 1 else None
        try:
            yield
        finally:
            self._depth -= 1
            if before is not None and self._since is not None:
                self._since += self._now() - before

    def lap(self, step: int) -> None:
        """Add the time since the last call to `step`."""
        self.start()
        before, self._since = self._since or 0.0, self._now()
        self.seconds[step] = self.seconds.get(step, 0.0) + self._since - before

    def peak(self) -> int | None:
        """In bytes, if it can be measured."""
        if not self._on_cpu:
            # The script may reset the device's figure, as loggers do after each step.
            self._highest = max(self._highest, torch.accelerator.max_memory_allocated())
            return self._highest
        return None if self._floor is None else max(0, _resident_peak() - self._floor)

    def _now(self) -> float:
        if not self._on_cpu:
            torch.accelerator.synchronize()
        return time.perf_counter()


def _reset_resident_peak() -> int:
    heap.trim()
    Path("/proc/self/clear_refs").write_text("5")
    return _resident_peak()


def _resident_peak() -> int:
    """Without mapped files, such as the libraries' code."""
    status = Path("/proc/self/status").read_text()
    kibibytes = dict(re.findall(r"(\w+):\s+(\d+) kB", status))
    return (int(kibibytes["VmHWM"]) - int(kibibytes.get("RssFile", 0))) << 10
