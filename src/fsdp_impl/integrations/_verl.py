"""verl imports this in each of its processes, as a plugin. It switches one only if asked to."""

from fsdp_impl.api.install import install
from fsdp_impl.startup.workers import requested

if (arguments := requested()) is not None:
    install(**arguments)
