"""Cutting the meter's readings into each model's steps, and telling of them.

[Note: Who is slowest]
The report sends no message of its own, so it cannot put ranks out of step. Each control message
finds the largest of a few numbers over all ranks, and three more ride on it: the share of its last
step that a rank did not wait, with the rank in the low digits; that share negated; and its peak of
memory. So all ranks know the slowest and the quickest of a step during the next. A rank that hears
such numbers starts to measure too.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import sub
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import patches
from fsdp_impl._torch.resting import in_custom_forward
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.meter import Reading, meter
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.unit import Unit
from fsdp_impl.process import log
from fsdp_impl.report.files import StepFiles
from fsdp_impl.report.stats import Pace, Sample, StepStats, line_of, summarise
from fsdp_impl.startup.options import REPORT_TO

_PARTS = 1 << 20  # in which a share is sent
_FIRST = 2  # of the first rider, 0 says that a rank does not measure, and 1 that it has just begun


class Steps:
    """Those of one root. Each ends with the first optimizer step after a forward."""

    def __init__(self, name: str, channel: Channel) -> None:
        self.last: Sample | None = None
        self.inputs: int | None = None  # of the step under way. None before its first forward.
        self._name, self._channel = name, channel
        self._began: Reading | None = None
        self._unsaid: list[Sample] = []
        self._hint: str | None = None
        self._files: StepFiles | None = None

    def begin(self, reading: Reading) -> None:
        """Only the first forward begins a step."""
        self._began = self._began or reading

    def end(self, inputs: int, loss: Any, may_keep: bool, speaks: bool, reading: Reading) -> None:
        """The device has come to the end of a step."""
        spent, self._began = Reading(*map(sub, reading, self._began or reading)), reading
        if spent.seconds <= 0:
            return
        channel, own_peak = self._channel, _peak_bytes()
        self.last = sample = Sample(
            step=self.last.step + 1 if self.last else 1,
            spent=spent,
            inputs=inputs,
            loss=None if loss is None else float(loss),
            peak_bytes=max(own_peak, channel.heard[2]),
            pace=self._pace(),
            may_keep=may_keep,
        )
        share = max(0, int(_PARTS * (1 - spent.waited / spent.seconds)))
        channel.riders = _FIRST + share * len(channel.ranks) + channel.index, -share, own_peak
        if speaks:
            self._tell(sample)

    def _pace(self) -> Pace | None:
        """See [Note: Who is slowest]. The first step's says little: the ranks connect in it."""
        slowest, negated_least, _ = self._channel.heard
        if self.last is None or self.last.step == 1 or negated_least > 0:
            return None
        most, index = divmod(slowest - _FIRST, len(self._channel.ranks))
        rank, part = self._channel.ranks[index], self.last.spent.seconds / _PARTS
        host = meter.host_of[rank]
        name = host[0] if isinstance(host, tuple) else host
        return Pace(rank, str(name), (most + negated_least) * part, (_PARTS - most) * part)

    def _tell(self, sample: Sample) -> None:
        if sample.step == 1 and (folder := os.environ.get(REPORT_TO)):
            self._files = StepFiles(folder, self._name)
        if self._files:
            self._files.add(sample)
        if reporter.every is None:
            return
        self._unsaid.append(sample)
        if sample.step % reporter.every == 0:
            stats = summarise([each for each in self._unsaid if each.step > 1] or [sample])
            is_news = stats.hint not in (None, self._hint)
            log.warning("%s", line_of(self._name, stats) + f"\n  {stats.hint}" * is_news)
            self._unsaid, self._hint = [], stats.hint


class Reporter:
    """What the runtime tells of forwards and steps, once it `is_wanted`."""

    def __init__(self) -> None:
        self.is_wanted = REPORT_TO in os.environ
        self.every: int | None = None
        self._steps: WeakKeyDictionary[Unit, Steps] = WeakKeyDictionary()  # by root
        self._loss: Any = None  # a number, or a tensor on the device
        self._is_first_rank = False

    def stats_of(self, root: Unit) -> StepStats | None:
        """Of its last finished step."""
        self.is_wanted = True
        if not meter.is_paused:
            meter.deliver()
        steps = self._steps.get(root)
        return summarise([steps.last]) if steps and steps.last else None

    def note_forward(self, structure: Structure, channel: Channel, inputs: Any) -> None:
        """Before it opens. `inputs` are its arguments, or None if it computes no gradients."""
        if not meter.is_on:
            self.is_wanted, self._is_first_rank = True, dist.get_rank() == 0
            meter.start(structure.mesh.device)
            patches.around_backward(self._noting_loss)
        if meter.is_paused:
            return
        if (steps := self._steps.get(structure.root)) is None:
            steps = self._steps[structure.root] = Steps(structure.name, channel)
            meter.learn_hosts(channel.survey(structure.mesh, structure.settings).host_of)
            channel.riders = channel.riders if channel.riders[0] else (1, 1, 0)
        if inputs is not None:
            steps.inputs = (steps.inputs or 0) + _elements_of_first_tensor(*inputs)
        meter.read(steps.begin)

    def note_step(self, structures: Sequence[Structure]) -> None:
        """After the step of an optimizer that holds these models. The first speaks for all."""
        if meter.is_paused:
            return
        speaks = self._is_first_rank
        for structure in structures:
            if (steps := self._steps.get(structure.root)) and steps.inputs is not None:
                inputs, steps.inputs = steps.inputs, None
                may_keep = structure.options.keep_gathered is None
                meter.read(partial(steps.end, inputs, self._take_loss(), may_keep, speaks))
                meter.gathered.clear()
                speaks = False

    def _take_loss(self) -> Any:
        """In host memory, where it is by the time of the next reading."""
        loss, self._loss = self._loss, None
        if not isinstance(loss, Tensor):
            return loss
        on_host = torch.empty((), dtype=loss.dtype, device="cpu", pin_memory=True)
        return on_host.copy_(loss, non_blocking=True)

    def _noting_loss(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """Around autograd's engine. A loss is one number on which the script calls `backward`."""
        root = roots[0] if len(roots) == 1 and kwargs.get("accumulate_grad") else None
        is_nested = internals.graph_task() is not None or in_custom_forward()
        is_loss = type(root) is Tensor and root.numel() == 1 and root.is_floating_point()
        if root is not None and is_loss and not (is_nested or meter.is_paused):
            with internals.bookkeeping():
                loss = root.item() if root.is_cpu else root.sum(dtype=torch.float32)
                self._loss = loss if self._loss is None else self._loss + loss
        return run(roots, *args, **kwargs)


reporter = Reporter()


def _elements_of_first_tensor(args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """A language model's is its tokens, of which masks and labels would only be copies."""
    for value in (*args, *kwargs.values()):
        for leaf in [value] if isinstance(value, Tensor) else internals.flatten(value):
            if isinstance(leaf, Tensor):
                return leaf.numel()
    return 0


def _peak_bytes() -> int:
    """It resets no statistic, since those are the user's too."""
    if meter.device.type != "cpu":
        return torch.accelerator.max_memory_allocated(meter.device)
    if sys.platform != "linux":
        return 0
    import resource  # /proc, which `memory_of` reads, would cost a percent of a short step

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
