"""CPU offload beside FSDP2: modelled steps of Llama-8B, and the host's part as it is measured."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from fsdp_impl.harness.ranks import run_ranks
from fsdp_impl.harness.timeline import trace
from fsdp_impl.harness.timeline.hardware import H100S
from fsdp_impl.harness.timeline.replay import replay
from perf import timeline
from perf.test_timeline import publish
from perf.timeline import FSDP2, OURS, Engine, Row

PAGE = Path(__file__).parents[1] / "docs" / "offload.md"
GIB = 1 << 30
ROOM = Engine(ours=True, keep_gathered=64 * GIB)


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


def model(row, engine):
    """Seconds on each machine, bytes over the bus for a parameter, and the peaks of memory."""

    def body():
        entries = timeline.record(row, engine)
        machines = {name: each for name, each in MACHINES.items() if row.mesh == (each.gpus,)}
        timelines = {name: replay(entries, each.cluster) for name, each in machines.items()}
        with torch.device("meta"):
            parameters = sum(param.numel() for param in timeline.Transformer(row).parameters())
        sent = sum(entry.nbytes for entry in entries if isinstance(entry, trace.Copy))
        return (
            {name: each.seconds for name, each in timelines.items()},
            sent * row.mesh[0] / parameters,
            max(each.peak for each in timelines.values()),
            trace.host_memory(entries),
        )

    return run_ranks(body, 1, timeout=900)[0]


@pytest.mark.timeout(1800)
def test_modelled_steps():
    jobs = {
        "512 tokens": {"tokens": 512},
        "4,096 tokens": {},
        "4,096 tokens, `no_sync`": {"no_sync": True},
        "4,096 tokens, 1 microbatch": {"microbatches": 1},
    }
    for gpus in 1, 8:
        usual = Row((gpus,), microbatches=4, reduce_dtype=torch.bfloat16, offload=True)
        for job, changes in jobs.items():
            with ThreadPoolExecutor(2) as pool:
                r = list(pool.map(model, [usual._replace(**changes)] * 3, (FSDP2, OURS, ROOM)))
            print(gpus, job)
            for s, b, p, h in r:
                print(
                    "   ",
                    [round(x, 2) for x in s.values()],
                    round(b, 1),
                    round(p / GIB, 2),
                    [round(x / GIB, 1) for x in h],
                )
