"""Timing steps in turns, so that whatever disturbs the machine disturbs all alike.

Each team of ranks has processes of its own. In a shared heap, one engine would run on the pages
that another had faulted in, or pay for those that another had given back.
"""

import gc
import socket
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Client, Connection
from statistics import median
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from fsdp_impl.harness.ranks import report
from perf.ratios import Ratio

WARM_UP_STEPS = 2  # an engine learns its order in the first, and prefetches from the second
FEWEST_ROUNDS = 6  # for a 95% interval
LAUNCHES = 3  # each lays memory out anew, which can favour an engine for as long as it lasts
TURN_SECONDS = 0.25  # a short step is repeated, since the first finds the caches cold
SHORT_TURN_SECONDS = 0.02
TIGHT = 1.12  # from one end of an interval to the other
OVERTIME = 2  # how many times as long a later launch may go on, to get that tight


def take_turns(rig, preparations, seconds, tight=TIGHT, launches=LAUNCHES):
    """By name, the seconds that a step took in each round.

    Each of `preparations` runs on a team of its own, and returns its steps by name. The first two
    names are the pair whose ratio should come out `tight`.
    """
    launches, times = launches if seconds else 1, {}
    share = seconds / launches
    for launch in range(1, launches + 1):
        with ExitStack() as stack:
            teams = [stack.enter_context(_team(rig, prepare)) for prepare in preparations]
            turns = deque((name, team) for team in teams for name in team.names)
            times = times or {name: [] for name, _ in turns}
            pair, start = list(times.values())[:2], time.monotonic()
            turns.rotate(launch)
            while (
                len(pair[0]) < FEWEST_ROUNDS * launch / launches
                or (elapsed := time.monotonic() - start) < share
                or (launch > 1 and elapsed < OVERTIME * share and _spread(*pair) > tight)
            ):
                for name, team in turns:
                    times[name].append(team.turn(name, min(TURN_SECONDS, seconds)))
                turns.rotate()
    return times


class OneAtATime(dict):
    """Jobs by name, each a function that prepares a step. Only the latest one's objects exist.

    A step may have an attribute `before`, a function that is not timed, and one `warm_ups`.
    """

    _name = _step = None

    def __getitem__(self, name):
        if name != self._name:
            self._name, self._step = name, None
            gc.collect()
            self._step = step = super().__getitem__(name)()
            for _ in range(getattr(step, "warm_ups", WARM_UP_STEPS)):
                getattr(step, "before", tuple)()
                step()
            gc.collect()
        return self._step


@contextmanager
def job_by_job(rig, preparations):
    """For teams whose preparations return a `OneAtATime`: by team, a function that times a job."""
    with ExitStack() as stack:
        teams = [stack.enter_context(_team(rig, prepare)) for prepare in preparations]
        yield [partial(team.turn, seconds=SHORT_TURN_SECONDS) for team in teams]


def _spread(one, other):
    ratio = Ratio.of(one, other)
    return ratio.high / ratio.low


class _Team:
    def __init__(self, ranks):
        self._ranks = ranks
        self.names = self._answers()[0]

    def turn(self, name, seconds):
        """The median of a turn's steps. A step lasts as long as the slowest rank takes."""
        steps, end = (
            [],
            time.monotonic() + 4 * seconds,
        )  # for a step that is short beside its set-up
        while not steps or (sum(steps) < seconds and time.monotonic() < end):
            for rank in self._ranks:
                rank.send(name)
            steps.append(max(self._answers()))
        return median(steps)

    def _answers(self):
        return [rank.recv() for rank in self._ranks]


@contextmanager
def _team(rig, prepare):
    """Ranks leave when their connection closes, so Ctrl-C need not wait for them."""
    with ExitStack() as stack:
        # A socket's path must be short, and TMPDIR may not be.
        address = f"{stack.enter_context(TemporaryDirectory(dir='/tmp'))}/turns"
        door = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        door.settimeout(0.1)
        launch, ranks = _in_background(rig.run, _serve, address, prepare, rig), []
        while len(ranks) < rig.processes:
            if launch.done():
                launch.result()
            with suppress(TimeoutError):
                ranks.append(stack.enter_context(Connection(door.accept()[0].detach())))
        # A rank's own error, which the launch raises, says more than its closed connection.
        try:
            yield _Team(ranks)
        except (EOFError, ConnectionError):
            stack.close()
            launch.result()
            raise
    launch.result()


def _in_background(function, *args):
    """Unlike an executor's, this thread is not waited for at exit."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _serve(address, prepare, rig):
    steps = prepare()
    if not isinstance(steps, OneAtATime):
        for step in [*steps.values()] * WARM_UP_STEPS:
            step()
            report("warming up")
    # Else a rare full collection, over all of torch's objects, lands in some step.
    gc.collect()
    gc.freeze()
    with suppress(EOFError, BrokenPipeError, ConnectionResetError), Client(address) as conductor:
        conductor.send(list(steps))
        while True:
            if conductor.poll(30):
                conductor.send(_time(steps[conductor.recv()], rig))
            report("not stalled")


def _time(step, rig):
    getattr(step, "before", tuple)()
    if not rig.fake:
        dist.all_reduce(torch.zeros(1, device=rig.device))
    synchronize = torch.get_device_module(rig.device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start
