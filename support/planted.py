"""Engines that are each wrong in one way, with what `check` must say about them."""

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl.harness.engines import DDP, FSDP2
from support import sample_jobs

WEIGHT = "block.0.weight"
# Adam's first step on DTensors costs more than the rest of a check, so only faults that involve it
# have it.
WITH_ADAM = sample_jobs.tied
WITH_SGD = replace(WITH_ADAM, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))


@dataclass(frozen=True)
class Fault:
    engine: type
    says: tuple[str, ...]
    options: dict = field(default_factory=dict)


FAULTS = {}


def planted(*says, **options):
    def register(engine):
        defaults = {"job": WITH_SGD, "world": 2, "steps": 1}
        FAULTS[engine.__name__] = Fault(engine, says, defaults | options)
        return engine

    return register


class Planted(FSDP2):
    reductions = ("mean",)
    checkpoints = False
    steps_taken = 0

    @property
    def weight(self):
        return self.model.get_parameter(WEIGHT)

    def backward(self, loss):
        super().backward(loss)
        if self.weight.grad is not None:
            self.spoil_gradient(self.weight.grad.to_local())

    def spoil_gradient(self, shard):
        pass

    def step(self):
        super().step()
        self.steps_taken += 1


@planted(
    f"step 1: gradient {WEIGHT}", "a constant factor of 2", "a sum where a mean", job=WITH_ADAM
)
class Doubled(Planted):
    def spoil_gradient(self, shard):
        shard.mul_(2)


@planted(f"step 1: gradient {WEIGHT} differs by 1.0e-04", "a constant factor")
class OffByAHundredthOfAPercent(Planted):
    def spoil_gradient(self, shard):
        shard.mul_(1.0001)


@planted(f"step 1: gradient {WEIGHT}", "only the shard of rank 1", "rows 9 to 16")
class OneShardZeroed(Planted):
    def spoil_gradient(self, shard):
        shard.mul_(dist.get_rank() != 1)


@planted(f"step 1: gradient {WEIGHT}", "NaN")
class ReadBeforeWritten(Planted):
    def spoil_gradient(self, shard):
        shard[-1, -1] = torch.nan


@planted(f"step 1: gradient {WEIGHT}", "the gradient is missing")
class GradientDropped(Planted):
    def spoil_gradient(self, shard):
        self.weight.grad = None


@planted(f"step 1: gradient {WEIGHT}", "exists only on rank 0")
class GradientOnOneRank(Planted):
    def spoil_gradient(self, shard):
        if dist.get_rank() == 1:
            self.weight.grad = None


@planted("sum against mean", "step 1: gradient", "a mean where a sum was asked for")
class MeanForSum(Planted):
    reductions = ("mean", "sum")

    def shard(self):
        self.setup = replace(self.setup, reduction="mean")
        super().shard()


@planted("sum against mean", "step 2: gradient", "only the shard of rank 1", steps=2)
class LaterSumsSpoiled(Planted):
    reductions = ("mean", "sum")

    def spoil_gradient(self, shard):
        if self.setup.reduction == "sum" and self.steps_taken and dist.get_rank() == 1:
            shard.mul_(0.5)


@planted("step 1: gradient", "rank", "were not reduced", world=None, mesh="2x2")
class ReplicasNotReduced(Planted):
    def shard(self):
        self.setup = replace(self.setup, mesh=self.setup.mesh["shard"])
        super().shard()


@planted(f"after sharding: weight {WEIGHT}", "the shard of rank 1 is off by one row")
class ShardOffByOneRow(Planted):
    def shard(self):
        whole = self.weight.detach().clone()
        super().shard()
        if dist.get_rank() == 1:
            self.weight.detach().to_local().copy_(whole[8:16])


@planted("step 3: gradient norm", "padding", steps=3)
class PaddingInTheNorm(Planted):
    def clip(self, max_norm):
        gradients = [p.grad.full_tensor() for p in self.model.parameters()]
        padded = [torch.cat([g, g[: len(g) % 2]]).flatten() for g in gradients]
        norm = torch.cat(padded).norm()
        nn.utils.clip_grads_with_norm_(self.model.parameters(), max_norm, norm)
        return norm


@planted("step 2: output model(...) in microbatch 2", "stale weights", steps=2)
class StaleWeights(Planted):
    def shards(self):
        return [p.detach().to_local() for p in self.parameters]

    def shard(self):
        super().shard()
        self.parameters = list(self.model.parameters())
        self.gathered = [shard.clone() for shard in self.shards()]

    def loss(self, batch):
        self.fresh = [shard.clone() for shard in self.shards()]
        torch._foreach_copy_(self.shards(), self.gathered)
        return super().loss(batch)

    def backward(self, loss):
        super().backward(loss)
        torch._foreach_copy_(self.shards(), self.fresh)


@planted("step 2: gradient", "microbatch 3 (rank 1) is missing", steps=2)
class MicrobatchLost(Planted):
    lose = False

    @contextmanager
    def no_sync(self):
        self.lose = dist.get_rank() == 1
        with super().no_sync():
            yield
        self.lose = False

    def backward(self, loss):
        super().backward(loss * (not self.lose))


@planted("step 2: gradient", "the last step's gradient is still in it", steps=2)
class GradientLeftOver(Planted):
    def zero_grad(self):
        pass


@planted("step 1: gradient", "added in bfloat16", precision="bf16", world=3)
class SummedInBfloat16(Planted):
    def shard(self):
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
        for unit in self.model.block, self.model:
            torch.distributed.fsdp.fully_shard(unit, mesh=self.setup.mesh, mp_policy=policy)


@planted("step 1: gradient head.weight", "a tie came apart: embed.weight and head.weight")
class Untied(Planted):
    def shard(self):
        self.model.head.weight = nn.Parameter(self.model.embed.weight.detach().clone())
        super().shard()


@planted("step 2: optimizer state", "started afresh", steps=2, job=WITH_ADAM)
class OptimizerStateLost(Planted):
    def step(self):
        self.optimizer.state.clear()
        super().step()


@planted(f"step 1: weight {WEIGHT}", "left it unchanged")
class UpdateLost(Planted):
    def step(self):
        before = self.weight.detach().clone()
        super().step()
        self.weight.detach().copy_(before)


@planted("step 1: weight embed.weight differs by 1.0e-05", job=WITH_ADAM)
class WeightDecayForgotten(Planted):
    def step(self):
        self.optimizer.param_groups[0]["weight_decay"] = 0.0
        super().step()


@planted("save and resume", "optimizer state", "is missing", job=WITH_ADAM)
class ResumesWithoutOptimizer(Planted):
    checkpoints = True

    def load(self, path):
        super().load(path)
        self.optimizer.state.clear()


@planted("step 1: buffer 0.1.running_mean on rank 0", job=sample_jobs.conv)
class StatisticsFrozen(DDP):
    def shard(self):
        self.model[0][1].momentum = 0.0
        super().shard()


@planted(
    "step 1: gradient experts.3.bias", "zeros where one process has None", job=sample_jobs.routed
)
class ZerosForUnused(DDP):
    def backward(self, loss):
        super().backward(loss)
        for weight in self.model.parameters():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)


@planted(
    "crashed", "step 2, forward and backward, rank 1 died (Abort", "in spoil_gradient", steps=2
)
class Aborts(Planted):
    def spoil_gradient(self, shard):
        if self.steps_taken == 1 and dist.get_rank() == 1:
            os.abort()


@planted("hung", "rank 0 stalled in", "rank 1 stalled in", "in barrier", "in shard", timeout=10)
class Hangs(Planted):
    def shard(self):
        if dist.get_rank() == 1:
            time.sleep(1e6)
        dist.barrier()
