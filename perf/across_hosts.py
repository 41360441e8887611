"""Ranks on several hosts, and the engines that are compared there."""

import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fsdp_impl import MixedPrecision, fully_shard
from fsdp_impl.comm.settings import using
from fsdp_impl.harness.engines import FSDP2, FsdpImpl
from fsdp_impl.harness.ranks import run_ranks
from perf.contenders import OURS, RIVAL, Contender
from perf.instruments import Rig
from perf.ring import RingReduceScatter, RingWire
from perf.turns import WARM_UP_STEPS
from support.hosts import Host, bytes_sent, hosts

HSDP = "tuned HSDP"


@dataclass(frozen=True)
class HostsRig(Rig):
    """The ranks are numbered host by host, as torchrun numbers them."""

    hosts: tuple[Host, ...] = ()

    def run(self, function, *args):
        def on_rank(folder):
            rank, each = int(os.environ["RANK"]), self.world // len(self.hosts)
            self.hosts[rank // each].enter()
            os.environ.update(LOCAL_RANK=str(rank % each), LOCAL_WORLD_SIZE=str(each))
            store = dist.FileStore(f"{folder}/store", self.world)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=self.world)
            return function(*args)

        with TemporaryDirectory() as folder:
            return run_ranks(on_rank, self.world, folder, join_group=False, timeout=500)

    def bytes_sent(self, job, contenders):
        """By name, what leaves the busiest host in a step, by its network device's count."""

        def count(contender):
            training = contender.start(job, self.device)
            for _ in range(WARM_UP_STEPS):
                training.step()
            before = _sent_when_all_are_here()
            training.step()
            return _sent_when_all_are_here() - before

        return {name: max(self.run(count, each)) for name, each in contenders.items()}


def _sent_when_all_are_here():
    dist.barrier()
    sent = bytes_sent()
    dist.barrier()
    return sent


@contextmanager
def on_hosts(count, ranks_each, megabits=None, effort=1.0):
    """Yields a `HostsRig`."""
    with hosts(count, megabits) as made:
        yield HostsRig(world=count * ranks_each, effort=effort, hosts=tuple(made))


class FlatFSDP2(FSDP2):
    """With default options, and the ring in place of gloo's reduce-scatter."""

    def shard(self):
        super().shard()
        for unit in [*self.units(), self.model]:
            unit.set_custom_reduce_scatter(RingReduceScatter())


class TunedHSDP(FlatFSDP2):
    """FSDP2 with a replica on each host, and one all-reduce between them in a step."""

    def shard(self):
        shards = int(os.environ["LOCAL_WORLD_SIZE"])
        shape, names = (dist.get_world_size() // shards, shards), ("replicate", "shard")
        self.setup = replace(self.setup, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
        super().shard()

    @contextmanager
    def no_sync(self):
        self.model.set_requires_all_reduce(False)
        yield
        self.model.set_requires_all_reduce(True)


def ours(keep_gathered):
    class OnCollectives(FsdpImpl):
        """With the transport that GPUs take, and the same ring as FSDP2."""

        def shard(self):
            policy = MixedPrecision(self.setup.compute_dtype, torch.float32)
            options = {"mesh": self.setup.mesh, "mp_policy": policy, "keep_gathered": keep_gathered}
            os.environ["FSDP_IMPL_TRANSPORT"] = "collective"
            with using(wire=RingWire):
                for unit in [*self.units(), self.model]:
                    fully_shard(unit, **options)

    return OnCollectives


def line_up(microbatches, keep_gathered=None, *, same_malloc=True):
    """In bf16, with float32 gradients. All microbatches but the last are under `no_sync`."""
    engines = {OURS: ours(keep_gathered), RIVAL: FlatFSDP2, HSDP: TunedHSDP}
    return {
        name: Contender(engine, torch.bfloat16, same_malloc=same_malloc, microbatches=microbatches)
        for name, engine in engines.items()
    }
