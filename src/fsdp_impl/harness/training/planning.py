"""Turns what a user asks for into configs, or into one clear error, before any rank starts."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fsdp_impl.harness.engines import Engine
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.training.trainer import PRECISIONS, RunConfig

# Every rank is a process of this machine with a copy of the model.
MOST_RANKS = 64


def parse_meshes(meshes: Any) -> list[tuple[int, ...]]:
    """From 2, "2,3", "2x2", or a list of those and of tuples such as (2, 2)."""
    if isinstance(meshes, str):
        meshes = meshes.split(",")
    if not isinstance(meshes, Iterable):
        meshes = [meshes]
    parsed = []
    for mesh in meshes:
        text = "x".join(map(str, mesh)) if isinstance(mesh, tuple | list) else str(mesh).strip()
        if not re.fullmatch(r"[1-9]\d{0,8}([xX][1-9]\d{0,8})?", text, re.ASCII):
            raise UsageError(
                f"{text!r} is not a mesh: give a number of ranks, such as 3, "
                "or REPLICASxSHARDS, such as 2x2"
            )
        parsed.append(tuple(map(int, text.lower().split("x"))))
    return list(dict.fromkeys(parsed))


def require_startable(mesh: tuple[int, ...]) -> None:
    if math.prod(mesh) > MOST_RANKS:
        raise UsageError(f"{math.prod(mesh)} ranks are too many to start: the most is {MOST_RANKS}")


def make_config(
    name: str, engine: type[Engine], mesh: tuple[int, ...], **options: Any
) -> RunConfig:
    """`options` are the fields of `RunConfig`. The reduction defaults to the engine's own."""
    reduction = options.pop("reduction", None)
    config = RunConfig(mesh, **options)
    precision, reproducible = config.precision, config.reproducible
    if precision not in PRECISIONS:
        raise UsageError(f"unknown precision {precision!r}: choose from {', '.join(PRECISIONS)}")
    devices.check_device(config.device)
    if reproducible and not engine.reproducible:
        raise UsageError(f"the engine {name} has no reproducible mode")
    if reproducible and reduction == "mean":
        raise UsageError("reproducible mode matches one process only with the reduction sum")
    reduction = "sum" if reproducible else reduction or engine.reductions[0]
    if reduction not in engine.reductions:
        offered = " and ".join(engine.reductions)
        raise UsageError(f"the engine {name} has no reduction {reduction!r}, only {offered}")
    return replace(config, reduction=reduction)


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be a positive number, not {value}")
