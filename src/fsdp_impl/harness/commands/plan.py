"""Show a model's units, memory per rank and traffic, without allocating it.

Run the engine on the meta device as one rank of a mesh that need not exist, and report what a
training step holds and sends. Activations are not counted.
"""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

from fsdp_impl.harness.commands._options import JOB_HELP, PRECISION_HELP
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.jobs.loading import load_job
from fsdp_impl.harness.jobs.pretrained import empty_model
from fsdp_impl.harness.plan.rehearsal import Costs, UnitCost, rehearse
from fsdp_impl.harness.reports.wording import printable
from fsdp_impl.harness.training.planning import parse_meshes

_MOST_RANKS = 1 << 18
_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=JOB_HELP)
    add("--world", metavar="N", required=True, help="the number of ranks, or REPLICASxSHARDS")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help=PRECISION_HELP)
    add("--json", action="store_true", help="print the figures as JSON, in bytes")


def run(args: argparse.Namespace) -> int:
    mesh, *more = parse_meshes(args.world)
    if more:
        raise UsageError(f"--world takes one mesh, not {args.world!r}")
    if math.prod(mesh) > _MOST_RANKS:
        raise UsageError(f"{math.prod(mesh):,} ranks are too many: the most is {_MOST_RANKS:,}")
    with redirect_stdout(sys.stderr):  # a job's file may print
        job = _job(args.model)
    costs = rehearse(job, mesh, torch.bfloat16 if args.precision == "bf16" else None)
    if args.json:
        asked = {"format": _FORMAT, "mesh": mesh, "precision": args.precision}
        print(json.dumps({**asked, **dataclasses.asdict(costs), "memory": costs.memory}, indent=1))
    else:
        ranks = f"{'x'.join(map(str, mesh))} rank{'s' * (math.prod(mesh) > 1)}"
        print(_describe(f"{args.model} on {ranks}, {args.precision}", costs))
    return 0


def _job(source: str) -> Job:
    if source.endswith(".py") or ":" in source:
        return load_job(source)
    return Job(model=partial(empty_model, source), batch=_unused, loss=_unused)


def _unused(*args: Any) -> Any:
    raise AssertionError("a rehearsal makes its own batch and loss")


def _describe(title: str, costs: Costs) -> str:
    alike: dict[tuple[str, int, int], list[UnitCost]] = {}
    for unit in costs.units:
        alike.setdefault((unit.kind, unit.parameters, unit.gathered_bytes), []).append(unit)
    units = [
        (_span(group), str(len(group)), f"{parameters:,}", _size(gathered))
        for (_, parameters, gathered), group in alike.items()
    ]
    memory = {
        "weights": costs.weights,
        "buffers": costs.buffers,
        "gradients": costs.gradients,
        "optimizer state": costs.optimizer_state,
        "gathered or in flight, at the peak": costs.in_flight,
        "total, without activations": costs.memory,
    }
    traffic = [(kind, str(costs.calls[kind]), _size(sent)) for kind, sent in costs.sent.items()]
    traffic.append(("total", str(sum(costs.calls.values())), _size(sum(costs.sent.values()))))
    sections = [
        f"{title}: {sum(unit.parameters for unit in costs.units):,} parameters",
        _table(("Units", "count", "parameters each", "gathered"), units),
        _table(("Memory of a rank", ""), [(name, _size(size)) for name, size in memory.items()]),
        _table((f"Traffic of a rank in a step ({costs.transport})", "calls", "sent"), traffic),
    ]
    return printable("\n\n".join(sections))


def _span(units: list[UnitCost]) -> str:
    first, last = units[0], units[-1]
    if first.name == first.kind:
        return f"{first.kind} (the root)"
    return f"{first.kind} ({first.name}{f' to {last.name}' * (last is not first)})"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heading, *((f"  {name}", *values) for name, *values in rows)]
    left, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "   ".join([name.ljust(left), *map(str.rjust, values, widths)]).rstrip()
        for name, *values in lines
    )


def _size(nbytes: int) -> str:
    power = min(4, max(0, nbytes.bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.2f} {' KMGT'[power]}iB" if power else f"{nbytes} B"
