"""Prepares the ranks of a real launch, as `Job.run` prepares its own."""

import os

if "FSDP_IMPL_RUN_PREFIX" in os.environ:  # not the launcher
    from clients import inside

    inside.prepare(os.environ["CLIENTS_OUTPUT"])
