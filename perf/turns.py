"""Timing steps in turns, so that whatever disturbs the machine disturbs all alike.

Each team of ranks has processes of its own. In a shared heap, one engine would run on the pages
that another had faulted in, or pay for those that another had given back.
"""

import gc
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Connection
from statistics import median
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from fsdp_impl.harness.ranks import report
from perf.ratios import Ratio

WARM_UP_STEPS = 2  # an engine learns its order in the first, and prefetches from the second
FEWEST_ROUNDS = 6  # for a 95% interval
TURN_SECONDS = 0.25  # a short step is repeated, since the first finds the caches cold
TIGHT = 1.12  # from one end of an interval to the other
OVERTIME = 3  # how many times as long a measurement may go on, to get that tight


def take_turns(rig, preparations, seconds):
    """By name, the seconds that a step took in each round.

    Each of `preparations` runs on a team of its own, and returns its steps by name. The first two
    names are the pair whose ratio should come out tight.
    """
    with ExitStack() as teams:
        team_of = {}
        for prepare in preparations:
            team = teams.enter_context(_team(rig, prepare))
            team_of.update(dict.fromkeys(team.names, team))
        names, times = list(team_of), {name: [] for name in team_of}
        start = time.monotonic()
        while not is_enough(times, time.monotonic() - start, seconds):
            first = len(times[names[0]]) % len(names)
            for name in names[first:] + names[:first]:
                times[name].append(team_of[name].turn(name, min(TURN_SECONDS, seconds)))
        return times


def is_enough(times, elapsed, seconds):
    one, other, *_ = times.values()
    if len(one) < FEWEST_ROUNDS or elapsed < seconds:
        return False
    ratio = Ratio.of(one, other)
    return ratio.high <= TIGHT * ratio.low or elapsed >= OVERTIME * seconds


class _Team:
    def __init__(self, ranks):
        self._ranks = ranks
        self.names = self._answers()[0]

    def turn(self, name, seconds):
        """The median of a turn's steps. A step lasts as long as the slowest rank takes."""
        steps = []
        while not steps or sum(steps) < seconds:
            for rank in self._ranks:
                rank.send(name)
            steps.append(max(self._answers()))
        return median(steps)

    def _answers(self):
        return [rank.recv() for rank in self._ranks]


@contextmanager
def _team(rig, prepare):
    with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        address, ranks = f"{folder}/turns", []
        with socket.create_server(address, family=socket.AF_UNIX) as door:
            door.settimeout(0.1)
            launch = thread.submit(rig.run, _serve, address, prepare, rig)
            try:
                while len(ranks) < rig.processes and not launch.done():
                    with suppress(TimeoutError):
                        ranks.append(Connection(door.accept()[0].detach()))
                if launch.done():
                    launch.result()
                yield _Team(ranks)
            finally:
                for rank in ranks:
                    rank.close()
                door.close()
                launch.result()  # a rank's own error says more than its closed connection


def _serve(address, prepare, rig):
    steps = prepare()
    for step in [*steps.values()] * WARM_UP_STEPS:
        step()
        report("warming up")
    # Else a rare full collection, over all of torch's objects, lands in some step.
    gc.collect()
    gc.freeze()
    with Client(address) as conductor, suppress(EOFError, BrokenPipeError):
        conductor.send(list(steps))
        while True:
            conductor.send(_time(steps[conductor.recv()], rig))
            report("measuring")


def _time(step, rig):
    if not rig.fake:
        dist.all_reduce(torch.zeros(1, device=rig.device))
    synchronize = torch.cuda.synchronize if rig.device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start
