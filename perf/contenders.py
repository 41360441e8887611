"""The engines that are measured, each set up as its own documentation advises."""

import os
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from fsdp_impl import MixedPrecision, fully_shard
from fsdp_impl.harness.engines import FSDP2, Compiled, Engine, FsdpImpl, Setup
from perf import malloc


class FSDP1(Engine):
    """With flat parameters, its default, which spares the optimizer most of its work."""

    def shard(self):
        units, dtype = set(self.units()), self.setup.compute_dtype
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self.model = fsdp.FullyShardedDataParallel(
                self.model,
                auto_wrap_policy=CustomPolicy(units.__contains__),
                mixed_precision=dtype and fsdp.MixedPrecision(dtype, torch.float32),
                device_id=next(self.model.parameters()).device,
            )


class DDP(Engine):
    """The harness's DDP looks for unused parameters, which would slow it down unfairly here."""

    def shard(self):
        self.model = DistributedDataParallel(self.model, gradient_as_bucket_view=True)

    def loss(self, batch):
        dtype = self.setup.compute_dtype
        with torch.autocast(self.setup.mesh.device_type, dtype, enabled=dtype is not None):
            return super().loss(batch)


class KeepingGathered(FsdpImpl):
    def shard(self):
        dtype = self.setup.compute_dtype
        policy = MixedPrecision(dtype, dtype and torch.float32)
        options = {"mesh": self.setup.mesh, "mp_policy": policy}
        for unit in [*self.units(), self.model]:
            fully_shard(unit, keep_gathered="auto", **options)


class OverCollectives(FsdpImpl):
    """On the transport that GPUs take. Its ranks run nothing else."""

    def shard(self):
        os.environ["FSDP_IMPL_TRANSPORT"] = "collective"
        super().shard()


class Inductor(Compiled):
    backend = "inductor"


class BucketingInductor(Inductor):
    def shard(self):
        from torch._inductor import config

        config.bucket_all_gathers_fx = config.bucket_reduce_scatters_fx = "all"
        super().shard()


@dataclass(frozen=True)
class Contender:
    """An engine with its options. It travels to the ranks, where `start` builds the model."""

    engine: type[Engine]
    compute_dtype: torch.dtype | None = None
    reproducible: bool = False
    same_malloc: bool = False  # it keeps freed memory, as fsdp_impl has it do on the CPU
    microbatches: int = 1

    def start(self, job, device):
        if self.same_malloc:
            malloc.keep_freed_memory()
        reduction = "sum" if self.reproducible else self.engine.reductions[0]
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        setup = Setup(mesh, self.compute_dtype, reduction, self.reproducible)
        torch.manual_seed(0)
        engine = self.engine(job, job.model().to(device), setup)
        torch.manual_seed(1 + dist.get_rank())
        return Training(engine, job.batch(dist.get_rank()).to(device), self.microbatches)


class Training:
    """One rank's model, optimizer and batch."""

    def __init__(self, engine, batch, microbatches=1):
        self.engine, self._batch, self._microbatches = engine, batch, microbatches

    def passes(self):
        for _ in range(self._microbatches - 1):
            with self.engine.no_sync():
                self.engine.backward(self.engine.loss(self._batch))
        self.engine.backward(self.engine.loss(self._batch))

    def step(self):
        self.passes()
        self.engine.step()
        self.engine.zero_grad()


OURS, RIVAL, KEEPING = "fsdp_impl", "FSDP2", "keep_gathered"


def line_up(compute_dtype=None, *, same_malloc=True):
    engines = {OURS: FsdpImpl, RIVAL: FSDP2, "FSDP1": FSDP1, "DDP": DDP}
    return {
        name: Contender(e, compute_dtype, same_malloc=same_malloc) for name, e in engines.items()
    }


def line_up_with_keeping():
    """The pair that is compared most closely comes first."""
    others = line_up()
    return {KEEPING: Contender(KeepingGathered, same_malloc=True)} | {
        n: others[n] for n in ("DDP", OURS, RIVAL)
    }
