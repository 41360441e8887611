"""`install`: the switch for programs whose framework calls torch's `fully_shard`."""

import logging
import os
import sys
from functools import cache
from typing import Any, Literal

from torch import nn
from torch.distributed import fsdp

from fsdp_impl._torch import fsdp2, patches
from fsdp_impl.api.module import FSDPModule, register_fsdp_forward_method, share_comm_ctx
from fsdp_impl.api.shard import fully_shard, set_default_keep_gathered
from fsdp_impl.errors import FSDPError
from fsdp_impl.process import log
from fsdp_impl.report import opening, unswitched
from fsdp_impl.report.steps import reporter
from fsdp_impl.startup import workers


def install(
    *, keep_gathered: int | Literal["auto"] | None = None, report_every: int | None = None
) -> None:
    """Make torch's `fully_shard` and its helpers this package's, for the rest of the process.

    It also holds for libraries that have imported them already. Call it on every rank, before the
    model is sharded. The first rank then logs what each model is sharded into, or that none is.
    For a script that you cannot change, use `torchrun ... -m fsdp_impl run train.py`.

    Args:
        keep_gathered: As in `fully_shard`, for every model that is sharded from now on and gives
            none itself. None leaves what an earlier call, or `run --keep-gathered`, has set.
        report_every: Have the first rank log a line of `step_stats` every so many optimizer steps.
            None leaves that as it is too.
    """
    if report_every is not None and not (type(report_every) is int and report_every > 0):
        raise FSDPError(f"report_every must be a number of steps, or None, not {report_every!r}.")
    if keep_gathered is not None:
        set_default_keep_gathered(keep_gathered)
    if report_every is not None:
        reporter.every, reporter.is_wanted = report_every, True
    workers.pass_on(keep_gathered=keep_gathered, report_every=report_every)
    _install_once()


@cache
def _install_once() -> None:
    patches.redirect("fully_shard", fully_shard)
    patches.redirect("register_fsdp_forward_method", _register_fsdp_forward_method)
    patches.redirect("share_comm_ctx", _share_comm_ctx)
    patches.before_optimizer_steps(unswitched.before_any_step)
    opening.show_openings()
    level = logging.WARNING if _speaks_for_the_job() else logging.DEBUG
    log.log(level, "torch's fully_shard is now fsdp_impl's.")


def _speaks_for_the_job() -> bool:
    """Other ranks and data loaders' workers would repeat it."""
    first = all(os.environ.get(name, "0") in ("0", "-1") for name in ("RANK", "LOCAL_RANK"))
    return first and "--multiprocessing-fork" not in sys.orig_argv


# What torch's runtime has taken, before `install` or through its `replicate`, needs its helpers.


def _is_torchs(module: Any) -> bool:
    return isinstance(module, fsdp.FSDPModule) and not isinstance(module, FSDPModule)


def _register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    if _is_torchs(module):
        fsdp2.register_fsdp_forward_method(module, method_name)
    else:
        register_fsdp_forward_method(module, method_name)


def _share_comm_ctx(modules: list[Any]) -> None:
    fsdp2.share_comm_ctx([module for module in modules if _is_torchs(module)])
    share_comm_ctx([module for module in modules if not _is_torchs(module)])
