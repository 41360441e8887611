"""CPU offload beside FSDP2: modelled steps of Llama-8B, and the host's part as it is measured."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product, repeat
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import fsdp_impl
from fsdp_impl.harness.ranks import run_ranks
from fsdp_impl.harness.timeline import trace
from fsdp_impl.harness.timeline.hardware import H100S
from fsdp_impl.harness.timeline.replay import replay
from perf import timeline
from perf.contenders import KEEPING, OURS, RIVAL
from perf.ratios import Ratio
from perf.test_timeline import publish
from perf.timeline import Engine, Row
from perf.workloads import mlps

PAGE = Path(__file__).parents[1] / "docs" / "offload.md"
GIB = 1 << 30
ENGINES = {
    RIVAL: timeline.FSDP2,
    OURS: timeline.OURS,
    "with room": Engine(True, keep_gathered=48 * GIB),
}


class Machine(NamedTuple):
    gpus: int
    bus: float  # GB/s for each GPU, in each direction
    memory: float  # GB/s that the host's cores reach together

    @property
    def cluster(self):
        host = H100S.host._replace(memory_rate=self.memory * 1e9)
        return H100S._replace(gpus_a_host=self.gpus, bus_rate=self.bus * 1e9, host=host)


MACHINES = {
    "1 GPU, PCIe 4": Machine(1, 25, 200),
    "1 GPU, PCIe 5": Machine(1, 50, 200),
    "8 GPUs, PCIe 4 shared by two": Machine(8, 12.5, 400),
    "8 GPUs, PCIe 5": Machine(8, 50, 400),
}


class Modelled(NamedTuple):
    seconds: dict[str, float]  # by machine
    sent: float  # bytes over the bus for each parameter
    peak: int
    on_host: int
    pinned: int

    def cells(self):
        sizes = {"GPU": self.peak, "host": self.on_host, "of that, pinned": self.pinned}
        return {"bytes a parameter": f"{self.sent:.1f}"} | {
            name: f"{nbytes / GIB:.1f} GiB" for name, nbytes in sizes.items()
        }


def model(row, engine):
    def body():
        entries = timeline.record(row, engine)
        machines = {name: each for name, each in MACHINES.items() if row.mesh == (each.gpus,)}
        timelines = {name: replay(entries, each.cluster) for name, each in machines.items()}
        with torch.device("meta"):
            parameters = sum(param.numel() for param in timeline.Transformer(row).parameters())
        sent = sum(entry.nbytes for entry in entries if isinstance(entry, trace.Copy))
        return Modelled(
            {name: each.seconds for name, each in timelines.items()},
            sent * row.mesh[0] / parameters,
            max(each.peak for each in timelines.values()),
            *trace.host_memory(entries),
        )

    return run_ranks(body, 1, timeout=900)[0]


JOBS = {
    "512 tokens": {"tokens": 512},
    "4,096 tokens": {},
    "4,096 tokens, `no_sync`": {"no_sync": True},
    "4,096 tokens, 1 microbatch": {"microbatches": 1},
}
BOUND_BY_THE_BUS = "1 GPU, PCIe 4", "8 GPUs, PCIe 4 shared by two"


@pytest.mark.cpu_only
def test_modelled_steps(pytestconfig):
    speeds, costs, leads = {name: {} for name in MACHINES}, {}, {}
    for gpus, (job, changes) in product((1, 8), JOBS.items()):
        row = Row((gpus,), microbatches=4, reduce_dtype=torch.bfloat16, offload=True)
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(model, repeat(row._replace(**changes)), ENGINES.values()))
        theirs, ours, roomy = results
        assert ours.peak <= theirs.peak, job
        for name, seconds in theirs.seconds.items():
            lead = leads[name, job] = seconds / ours.seconds[name]
            speeds[name][job] = f"{lead:.2f}, {seconds / roomy.seconds[name]:.2f}"
        if gpus == 1 and not changes:
            costs = {name: each.cells() for name, each in zip(ENGINES, results, strict=True)}
    publish(pytestconfig, "speed", speeds, PAGE)
    publish(pytestconfig, "costs", costs, PAGE)
    assert min(leads.values()) >= 1
    assert all(leads[name, job] >= 2 for name in BOUND_BY_THE_BUS for job in [*JOBS][:2])


def offloaded(engine, job, device, **options):
    """The model and its default AdamW, as a script for FSDP2 makes them."""
    torch.manual_seed(0)
    with torch.device(device):
        model = job.model()
    common = {
        "mesh": init_device_mesh(device, (dist.get_world_size(),)),
        "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16 if device != "cpu" else None),
        "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=device != "cpu"),
    }
    for block in model:
        engine.fully_shard(block, **common)
    engine.fully_shard(model, **common, **options)
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.cpu_only
def test_the_hosts_part_of_a_step(rig, figures, record):
    job = mlps(width=4096, units=1, tokens=2)  # a shard is as large as one of Llama-8B on two GPUs

    def prepare(name, engine):
        model, optimizer = offloaded(engine, job, "cpu")
        job.loss(model, job.batch(0)).backward()

        def step():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        return {name: step}

    preparations = partial(prepare, OURS, fsdp_impl), partial(prepare, RIVAL, fsdp)
    times = rig.interleave(*preparations, seconds=15)
    record(times, OURS)
    speed_up = Ratio.of(times[RIVAL], times[OURS])
    cells = {OURS: f"{median(times[OURS]) * 1e3:.1f} ms", "speed-up over FSDP2": f"{speed_up}"}
    figures.add(
        "optimizers",
        "clipping and a default AdamW, large tensors",
        cells | {"goal over FSDP2": "2.00"},
    )
    assert speed_up.high >= 2, f"{speed_up} times FSDP2's speed"


@pytest.mark.device_only
def test_passes_on_one_device(rig):
    """Four microbatches of so few tokens that the bus is the limit. The simulator has no speed."""
    is_real = rig.device != "sim"
    job = mlps(width=4096 if is_real else 32, units=8, tokens=256)

    def prepare(name, engine, **options):
        torch.set_num_threads(os.cpu_count())  # as torchrun leaves it for a single rank
        model, _ = offloaded(engine, job, rig.device, **options)
        idle, batch = torch.optim.SGD(model.parameters(), lr=0), job.batch(0).to(rig.device)

        def step():
            for _ in range(4):
                job.loss(model, batch).backward()
            model.zero_grad()
            idle.step()  # it has no gradients to work on, but all weights are cast anew

        return {name: step}

    times = replace(rig, world=1).interleave(
        partial(prepare, OURS, fsdp_impl),
        partial(prepare, RIVAL, fsdp),
        partial(prepare, KEEPING, fsdp_impl, keep_gathered="auto"),
        seconds=15 * is_real,
        launches=1,
    )
    speed_ups = {name: Ratio.of(times[RIVAL], times[name]) for name in (OURS, KEEPING)}
    print(f"FSDP2 takes {median(times[RIVAL]):.2f} s. Times as fast:")
    print(*(f"{name} {ratio}" for name, ratio in speed_ups.items()), sep="\n")
    if not is_real:
        pytest.skip("the steps ran, but the simulated device has no speed to judge")
    assert speed_ups[OURS].high >= 2, f"{speed_ups[OURS]} times FSDP2's speed"
