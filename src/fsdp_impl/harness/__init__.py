"""Tools that prove, on real processes, that an engine trains a model as one process does."""

from fsdp_impl.harness.checking.check import check
from fsdp_impl.harness.engines import Engine, register_engine
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.reports.results import CheckFailed

__all__ = ["CheckFailed", "Engine", "Job", "UsageError", "check", "register_engine"]
