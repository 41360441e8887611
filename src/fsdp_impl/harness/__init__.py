"""Tools that prove an engine right on real processes."""

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.job import Job

__all__ = ["Job", "UsageError"]
