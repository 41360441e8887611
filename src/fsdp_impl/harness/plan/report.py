"""An `Estimate` as text, as JSON and as a picture."""

import dataclasses
import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from fsdp_impl.harness.plan.advice import MOST_ROWS, USABLE, most_padded
from fsdp_impl.harness.plan.idle import Idle
from fsdp_impl.harness.plan.lines import lines_between
from fsdp_impl.harness.plan.planning import Estimate, Fit, MemoryCurve, StepEstimate
from fsdp_impl.harness.plan.rehearsal import Costs, UnitCost
from fsdp_impl.harness.plan.workload import Workload
from fsdp_impl.harness.reports.plots import ALARM, COLOURS, picture
from fsdp_impl.harness.reports.wording import printable
from fsdp_impl.harness.timeline import trace

_FORMAT = 1
_COLUMNS, _LINES = 64, 6
_MOST_NAMED = 4


def as_json(plan: Estimate, run: Workload) -> dict[str, Any]:
    found = {"format": _FORMAT, "mesh": run.mesh, "precision": _options(run)["precision"]}
    found |= {**dataclasses.asdict(plan.costs), "memory": plan.costs.memory}
    if plan.step is not None:
        found["step"] = _step_as_json(plan.step, run)
        found["never_ran"] = plan.idle.parts if plan.idle else {}
    if (fit := plan.fit) is not None:
        steps = {"change": fit.change, "keeping": fit.keeping, "adapters": fit.adapters}
        found["fit"] = vars(fit) | {name: s and _step_as_json(s, run) for name, s in steps.items()}
    return found


def _step_as_json(step: StepEstimate, asked: Workload) -> dict[str, Any]:
    return {
        "options": _options(step.run),
        "lines": lines_between(asked, step.run, step.logits)._asdict(),
        "peak": step.memory.peak,
        "at_peak": {kind.replace(" ", "_"): size for kind, size in step.memory.at_peak.items()},
        "on_host": step.on_host,
        "pinned": step.pinned,
        "modelled_seconds": step.seconds,
        "modelled_waiting_seconds": step.waiting,
    }


def _options(run: Workload) -> dict[str, Any]:
    """By the names of the command's flags."""
    fields = dict(vars(run))
    world, dtype = "x".join(map(str, fields.pop("mesh"))), fields.pop("compute_dtype")
    return {"world": world, "precision": "bf16" if dtype else "fp32", **fields}


def title_of(model: str, run: Workload) -> str:
    options = _options(run)
    parts = [
        f"{model} on {options['world']} rank{'s' * (math.prod(run.mesh) > 1)}",
        options["precision"],
        run.batch
        and f"batch {run.batch:,}" + (f" x {run.seq_len:,} tokens" if run.seq_len else ""),
        run.microbatches > 1 and f"{run.microbatches:,} microbatches",
        run.no_sync and "no_sync",
        run.checkpointing and "checkpointing",
        run.lora and f"LoRA rank {run.lora}",
        run.qlora and f"QLoRA rank {run.qlora}",
        run.loss_chunks and f"loss in {run.loss_chunks:,} chunks",
        run.offload and "offloaded shards",
        run.offload_activations and "offloaded activations",
        run.context_parallel and f"{run.context_parallel} ranks to a row",
        run.images and f"{run.images:,} image{'s' * (run.images > 1)} in a row",
    ]
    return ", ".join(map(str, filter(None, parts)))


def as_text(plan: Estimate, title: str, gpu: str, speed_of: str) -> str:
    """`gpu` is what the run should fit, and `speed_of` what its time is modelled on."""
    costs = plan.costs
    traffic = [(kind, str(costs.calls[kind]), size(sent)) for kind, sent in costs.sent.items()]
    traffic.append(("total", str(sum(costs.calls.values())), size(sum(costs.sent.values()))))
    if costs.sent_by_host:
        traffic.append(("from all of a host's ranks to other hosts", "", size(costs.sent_by_host)))
    if costs.copied:
        traffic.append(("to and from the host's memory", "", size(costs.copied)))
    sections = [
        f"{title}: {sum(unit.parameters for unit in costs.units):,} parameters",
        _units(costs),
        _table((f"Traffic of a rank in a step ({costs.transport})", "calls", "sent"), traffic),
    ]
    if plan.step is None or plan.curve is None:
        sections.insert(2, _without_activations(costs))
        sections.append("For activations, give --seq-len or --batch. For a verdict, add --gpu.")
        return printable("\n\n".join(sections))
    sections += [_memory(plan.step), _chart(plan.curve), _time(plan.step, speed_of)]
    if plan.idle is not None:
        sections.append(_idle(plan.idle))
    if plan.fit is not None:
        sections.append(_verdict(plan.step, plan.fit, gpu, is_whole=plan.idle is None))
    return printable("\n\n".join(sections))


def _units(costs: Costs) -> str:
    alike: dict[tuple[str, int, int], list[UnitCost]] = {}
    for unit in costs.units:
        alike.setdefault((unit.kind, unit.parameters, unit.gathered_bytes), []).append(unit)
    rows = [
        (_span(group), str(len(group)), f"{parameters:,}", size(gathered))
        for (_, parameters, gathered), group in alike.items()
    ]
    table = _table(("Units", "count", "parameters each", "gathered"), rows)
    if (padded := most_padded(costs)) is None:
        return table
    return (
        f"{table}\nPadding makes {_span([padded])} {size(padded.padded_bytes)} when gathered, "
        f"{padded.padding_factor:.3g} times its size: its weights have too few rows for so many "
        "shards.\nUse a 2-D mesh with fewer, or cut another dimension with shard_placement_fn."
    )


def _without_activations(costs: Costs) -> str:
    memory = {
        "weights": costs.weights,
        "buffers": costs.buffers,
        "gradients": costs.gradients,
        "optimizer state": costs.optimizer_state,
        "gathered or in flight, at the peak": costs.in_flight,
        "total, without activations": costs.memory,
    }
    memory |= _on_host(costs)
    return _table(("Memory of a rank", ""), [(name, size(each)) for name, each in memory.items()])


def _on_host(held: Costs | StepEstimate) -> dict[str, int]:
    return {"on the host": held.on_host, "of that, pinned": held.pinned} if held.on_host else {}


def _memory(step: StepEstimate) -> str:
    rows = [
        (kind, size(step.memory.at_peak[kind]), size(step.memory.at_most[kind]))
        for kind in trace.KINDS
    ]
    rows.append((f"peak, in the {step.memory.phase}", size(step.memory.peak), ""))
    rows += [(name, "", size(nbytes)) for name, nbytes in _on_host(step).items()]
    return _table(("Memory of a rank", "at the peak", "at most"), rows)


def _chart(curve: MemoryCurve) -> str:
    """Plain characters, which every terminal and log can hold."""
    totals = list(map(sum, zip(*curve.held.values(), strict=True)))
    width = curve.seconds[-1] / _COLUMNS or 1
    edges = [bisect_right(curve.seconds, column * width) for column in range(_COLUMNS + 1)]
    columns = [max(totals[start - 1 : stop]) for start, stop in pairwise(edges)]
    lines = ["Memory over the step"]
    for line in range(_LINES, 0, -1):
        fill = (each / max(totals) * _LINES - (line - 1) for each in columns)
        bars = "".join("#" if each > 0.75 else "." if each > 0.25 else " " for each in fill)
        lines.append(f"{size(max(totals)) if line == _LINES else '':>12} |{bars}".rstrip())
    axis = ""
    for name, begins in curve.phases:
        axis = axis.ljust(column := int(begins / width))[:column] + f"^{name}"
    return "\n".join([*lines, f"{'':14}{axis}"])


def _time(step: StepEstimate, speed_of: str) -> str:
    run = step.run
    text = f"Modelled step on {speed_of}: {_seconds(step)}"
    text += f", {step.waiting / step.seconds:.0%} of it waiting for communication"
    text += " or the host" * bool(step.on_host)
    if run.seq_len and run.batch:
        tokens = run.batch * run.seq_len * run.microbatches / (run.context_parallel or 1)
        text += f"; {tokens / step.seconds:,.0f} tokens/s for each GPU"
    return f"{text}."


def _idle(idle: Idle) -> str:
    names = sorted(idle.parts, key=idle.parts.__getitem__, reverse=True)
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return (
        f"Never ran: {', '.join(names[:_MOST_NAMED])}{more}, with {sum(idle.parts.values()):,} "
        "parameters.\nTheir activations, gradients and optimizer state are not counted."
        + " Give --images N to count them."
        * idle.wants_images
    )


def _verdict(step: StepEstimate, fit: Fit, gpu: str, *, is_whole: bool) -> str:
    largest = f"{'at least ' * (fit.largest_batch == MOST_ROWS)}{fit.largest_batch:,}"
    verdict = ("It fits" if is_whole else "What ran fits") if fit.fits else "It does not fit"
    lines = [
        f"{verdict}: it needs {size(step.memory.peak)}. "
        f"The room is {size(fit.room)} ({USABLE:.0%} of {gpu}).",
        f"The largest batch that fits is {largest}." if fit.largest_batch else "No batch fits.",
    ]
    if fit.adapters is not None:
        lines += _offer("These GPUs can train adapters", step.run, fit.adapters)
    if fit.change is not None:
        lines += _offer("The smallest change that fits", step.run, fit.change)
    elif not fit.fits:
        lines.append("No change that trains the same weights fits. Try smaller units.")
    if fit.keeping is not None:
        option = f"keep_gathered={fit.keeping.run.keep_gathered:_}"
        lines.append(f"Spare memory can save gathers: {option} ({_outcome(fit.keeping)}).")
    return "\n".join(lines)


def _offer(title: str, asked: Workload, step: StepEstimate) -> list[str]:
    lines = [f"{title}: {flags_between(asked, step.run)} ({_outcome(step)})."]
    places = "In your script:", "For each microbatch:"
    for place, code in zip(places, lines_between(asked, step.run, step.logits), strict=True):
        lines += [f"  {place}", *(f"    {line}" for line in code)] if code else []
    return lines


def flags_between(old: Workload, new: Workload) -> str:
    """The options of the command that turn one into the other."""
    before, after = _options(old), _options(new)
    return " ".join(_flag(name, value) for name, value in after.items() if value != before[name])


def _flag(name: str, value: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    return flag if value is True else f"no {flag}" if value is None else f"{flag} {value}"


def _outcome(step: StepEstimate) -> str:
    host = f" and {size(step.on_host)} on the host" * bool(step.on_host)
    return f"{size(step.memory.peak)}{host}, a modelled {_seconds(step)}"


def _seconds(step: StepEstimate) -> str:
    return f"{step.seconds:{'.3g' if step.seconds < 100 else '.0f'}} s"


def plot(target: Path, plan: Estimate, title: str) -> None:
    """Write a PNG of memory over the step, stacked by kind."""
    assert plan.curve is not None
    curve = plan.curve
    with picture(target, 4.5) as figure:
        axes = figure.subplots()
        layers = [[each / 2**30 for each in held] for held in curve.held.values()]
        colours = [*COLOURS[:-1], "#777777"]
        axes.stackplot(curve.seconds, layers, labels=list(curve.held), colors=colours, step="post")
        if plan.fit is not None:
            axes.axhline(plan.fit.room / 2**30, color=ALARM, linestyle="--", label="room")
        for _, begins in curve.phases[1:]:
            axes.axvline(begins, color="black", linewidth=0.6)
        names, beginnings = zip(*curve.phases, strict=True)
        axes.secondary_xaxis("top").set_xticks(beginnings, names, ha="left")
        axes.set(xlabel="modelled seconds", ylabel="GiB of a rank", xlim=(0, curve.seconds[-1]))
        axes.set_title(printable(title), loc="left", fontsize=11)
        figure.legend(loc="outside right center", reverse=True)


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


def size(nbytes: int) -> str:
    power = min(4, max(0, nbytes.bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.2f} {' KMGT'[power]}iB" if power else f"{nbytes} B"
