"""The line that says what was sharded, when a model first runs."""

import logging
from functools import cache

import torch.distributed as dist

from fsdp_impl.comm.hosts import Survey
from fsdp_impl.model.structure import Structure
from fsdp_impl.process import log

_is_shown = False


def show_openings() -> None:
    """From now on. A script that was switched has no other sign of what became of its model."""
    global _is_shown
    _is_shown = True


def announce(structure: Structure, survey: Survey) -> None:
    mesh, params = structure.mesh, [param.dtensor for param in structure.params]
    total, trained = (
        sum(param.numel() for param in params),
        sum(param.numel() for param in params if param.requires_grad),
    )
    size = f"{total:,} parameters" + f" ({trained:,} trained)" * (trained != total)
    layout = _count(mesh.shards, "shard")
    if mesh.size > mesh.shards:
        layout = f"{mesh.size // mesh.shards} replicas of {layout}"
    level = logging.WARNING if _is_shown else logging.INFO
    _say_once(
        level if dist.get_rank() == 0 else logging.DEBUG,
        f"fsdp_impl runs {structure.name}: {size} in {_count(len(structure.number_of), 'unit')}, "
        f"as {layout}, on {_count(mesh.size, f'{mesh.device.type} rank')} and "
        f"{_count(len(set(survey.host_of.values())), 'host')}.",
    )


@cache
def _say_once(level: int, line: str) -> None:
    """Where only the layers are sharded, each is a root."""
    log.log(level, line)


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
