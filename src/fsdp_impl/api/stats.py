"""`step_stats`: the figures of the live report, for a script."""

from torch import nn

from fsdp_impl.errors import FSDPError
from fsdp_impl.model.unit import unit_of
from fsdp_impl.report.stats import StepStats
from fsdp_impl.report.steps import reporter


def step_stats(model: nn.Module) -> StepStats | None:
    """The figures of the model's last finished step, as a dataclass. None if there is none yet.

    One rank alone may call it, and it never waits. Steps are measured from the first call, or from
    `install(report_every=...)`. A device may be a step or two behind the script.

    The fields are `step`, `loss`, `seconds`, `inputs_per_second`, `peak_bytes`, `waiting_seconds`,
    `bytes_within_hosts`, `bytes_across_hosts`, `slowest_rank`, `slowest_host`, `slowest_by` and
    `hint`.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if (unit := next(filter(None, map(unit_of, modules)), None)) is None:
        raise FSDPError("step_stats takes a model that fully_shard or auto_shard has sharded.")
    return reporter.stats_of(unit.root)
