"""Counting what the host asks of the device, simulated or real."""

import warnings
from contextlib import contextmanager

import torch


@contextmanager
def host_waits():
    """Yields a list that ends up with a line for each time that the host waited for the device."""
    waits = []
    if torch.get_default_device().type == "sim":
        with torch.sim.Activity() as activity:
            yield waits
        waits += activity.waits
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # it misses waits for an event
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w)]


def current_stream():
    return torch.accelerator.current_stream()
