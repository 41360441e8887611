"""Ranks that outlive a program, so that the next costs milliseconds."""

import contextlib
import faulthandler
import functools
import math
import os
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener
from pathlib import Path

import torch.distributed as dist

from fsdp_impl.harness.adapters import FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import Case
from fsdp_impl.harness.cases.judging import Failure
from fsdp_impl.harness.cases.run import CaseRun
from fsdp_impl.harness.cases.running import failure_of, in_one_process, play_case
from fsdp_impl.harness.training.trainer import make_mesh
from support import wires

TIMEOUT = float(os.environ.get("PROGRAM_TIMEOUT", 60))


class Pools:
    """A set of ranks for each world size, replaced after any program that goes wrong."""

    def __init__(self, ranks, play):
        """`play(program, run)` runs a program and records what is to be judged."""
        self.ranks, self.play = ranks, play
        self.pools = {}

    def run(self, program, engine=FsdpImplAdapter):
        """Each rank's records or failure, and one process's records."""
        world = math.prod(program.mesh)
        if world not in self.pools:
            self.pools[world] = _Pool(self.ranks, world)
        return self.pools[world].run(self.play, program, engine)

    def discard(self):
        while self.pools:
            self.pools.popitem()[1].close()


class _Pool:
    def __init__(self, ranks, world):
        self.resources = contextlib.ExitStack()
        folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        thread = self.resources.enter_context(ThreadPoolExecutor(1))
        listeners = [Listener(str(folder / str(rank)), "AF_UNIX") for rank in range(world)]
        thread.submit(ranks.outcomes, world, _serve, folder, timeout=86400, group_timeout=TIMEOUT)
        self.pipes = []
        for listener in listeners:
            with listener:
                self.pipes.append(self.resources.enter_context(listener.accept()))

    def run(self, play, program, engine):
        for pipe in self.pipes:
            pipe.send((play, program, engine))
        expected = self.pipes[0].recv()
        if isinstance(expected, Failure):
            raise RuntimeError(f"the program fails in one process:\n{expected.stack}")
        return [self._ending(pipe) for pipe in self.pipes], expected

    @staticmethod
    def _ending(pipe):
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            return Failure("died", "the rank died or stalled; its stack is on stderr")

    def close(self):
        self.resources.close()


def _serve(folder):
    with Client(str(folder / str(dist.get_rank()))) as pipe, contextlib.suppress(EOFError):
        warnings.simplefilter("ignore")
        wires.use(wire=wires.HostileWire)
        mesh_of = functools.cache(make_mesh)
        while True:
            play, program, engine = pipe.recv()
            faulthandler.dump_traceback_later(2 * TIMEOUT, exit=True, file=2)
            case = Case(functools.partial(play, program))
            try:
                if dist.get_rank() == 0:
                    pipe.send(in_one_process(case, dist.get_world_size(), folder))
                os.environ["FSDP_IMPL_TRANSPORT"] = program.transport
                wires.use_sizes(program.sizes)
                wires.use(host_of=program.hosts.__getitem__)
                run = CaseRun(engine(), dist.get_world_size(), folder, mesh_of(program.mesh))
                records = play_case(case, run)
                assert not wires.outstanding(), "a message was never waited for"
                pipe.send(records)
            except Exception as error:
                pipe.send(failure_of(error))
                os._exit(1)  # At once, so that the others stop waiting for this rank.
            faulthandler.cancel_dump_traceback_later()
