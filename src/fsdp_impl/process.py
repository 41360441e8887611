"""Keeping gloo's socket threads from spinning where no core is idle.

Such a thread polls for a connection's lock. If, on waking, it takes the core from the very thread
that holds the lock, it spins until its time slice ends: milliseconds for a message that takes a
tenth of one. Under Linux's batch policy a thread keeps its share of the CPU, but does not take a
core from another on waking.
"""

import os
from contextlib import suppress
from pathlib import Path


def stop_preempting(thread_id: int) -> None:
    """0 is the calling thread. A policy that the user has chosen is left alone."""
    with suppress(AttributeError, OSError):  # not Linux, or not allowed
        if os.sched_getscheduler(thread_id) == os.SCHED_OTHER:
            os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


def calm_gloo() -> None:
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread may have ended
            if name.read_text().startswith("gloo_tcp_loop"):
                stop_preempting(int(name.parent.name))
