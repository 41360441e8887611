"""Peak memory and bytes sent, beside FSDP2, FSDP1 and DDP."""

from statistics import median

import pytest
import torch

from perf.contenders import KEEPING, OURS, RIVAL, Contender, KeepingGathered, line_up
from perf.workloads import MLPS_OF_32_MIB, SHAPES

MIB = 1 << 20


def in_mib(nbytes, spec):
    values = {name: value / MIB for name, value in nbytes.items()}
    return {name: f"{value:{spec}} MiB" for name, value in values.items()}, values


@pytest.mark.parametrize("malloc", ["held", pytest.param("resident", marks=pytest.mark.slow)])
def test_peak_memory(rig, figures, malloc):
    held = malloc == "held"
    contenders = line_up(same_malloc=not held)
    peaks = rig.peak_memory(MLPS_OF_32_MIB, contenders, launches=1 if held else 3, held=held)
    peaks = {name: median(each) for name, each in peaks.items()}
    cells, bars = in_mib(peaks, ".0f")
    ratio = peaks[OURS] / peaks[RIVAL]
    figures.add("memory", malloc, {**cells, "against FSDP2": f"{ratio:.2f}"}, bars)
    assert peaks[OURS] > 256 * MIB, "the meter missed the shards or their gradients"
    assert ratio <= (0.9 if rig.device == "cpu" else 1)


@pytest.mark.cpu_only
@pytest.mark.parametrize("row", ["deep", "wide", "bf16"])
def test_bytes_sent(rig, figures, row):
    shape, dtype = ("wide", torch.bfloat16) if row == "bf16" else (row, None)
    keeping = {KEEPING: Contender(KeepingGathered, dtype)}
    sent = rig.bytes_sent(SHAPES[shape], line_up(dtype) | keeping)
    figures.add("traffic", f"{shape}, bf16" if dtype else shape, *in_mib(sent, ".1f"))
    assert 0 < sent[OURS] <= sent[RIVAL]
    assert sent[KEEPING] <= 1.01 * sent["DDP"]
