"""Watches the ranks of a real launch. There `run` itself has accelerate shard on the CPU."""

import os

if "FSDP_IMPL_RUN_PREFIX" in os.environ:  # not the launcher
    from clients import inside

    inside.watch(os.environ["CLIENTS_OUTPUT"])
