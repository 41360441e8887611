"""The summary of a run, as Markdown to paste into a report."""

import platform
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from gpu_suite.missing import reason_to_skip
from gpu_suite.stages import ROOT

_PACKAGES = ("transformers", "accelerate", "peft")
_MOST_FAILURES = 20
_LONGEST_LINE = 200


def describe_machine(device):
    import torch

    module = torch.get_device_module(device)
    if device == "cuda":
        cards = f"{module.device_count()} x {module.get_device_name()}"
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        hardware = f"{cards}, CUDA {torch.version.cuda}, NCCL {nccl}"
    else:
        hardware = "the SIMULATED accelerator, not a GPU"
    software = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in _PACKAGES:
        try:
            software.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            software.append(f"no {name}")
    commit = ""
    with suppress(OSError):
        asked = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.run(asked, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return f"fsdp_impl {commit or '(no commit known)'} on {hardware}.\n{', '.join(software)}."


def describe_sharing(device):
    """Probes, and so settles for all stages, what ranks that share a card use."""
    sys.path.insert(0, str(ROOT / "src"))
    try:
        from fsdp_impl.harness.ranks import shared_card
    except ModuleNotFoundError as error:
        if why := reason_to_skip(str(error)):
            return f"No ranks can start: that {why}."
        raise
    backend, reason = shared_card(device)
    if reason:
        return f"Ranks that share a card FELL BACK to {backend}: {reason}"
    return f"Ranks that share a card use {backend}, each as a host of its own, by socket."


def summarise(machine, stages):
    lines = [machine, "", "| stage | result | tests | time |", "|---|---|---|---|"]
    for stage in stages:
        counts = [f"{count} {outcome}" for outcome, count in sorted(stage.outcomes.items())]
        if (left := stage.planned - len(stage.reached)) > 0:
            counts.append(f"{left} not reached")
        lines.append(
            f"| {stage.name} | {stage.state} | {', '.join(counts)} | {stage.seconds:.0f} s |"
        )
    for stage in stages:
        if details := _details(stage):
            lines += [
                "",
                f"{stage.name}:",
                "````",
                *(line[:_LONGEST_LINE] for line in details),
                "````",
            ]
    return "\n".join(lines) + "\n"


def _details(stage):
    results = stage.tests.items()
    failures = [f"{name}\n    {why}" for name, (outcome, why) in results if outcome == "failed"]
    lines = [line for failure in failures[:_MOST_FAILURES] for line in failure.splitlines()]
    if more := failures[_MOST_FAILURES:]:
        lines.append(f"and {len(more)} more, in {stage.log.name}")
    skips = Counter(why for _, (outcome, why) in results if outcome == "skipped")
    lines += [f"{count} skipped: {why}" for why, count in skips.items()]
    if stage.state in ("not run", "running"):
        return lines
    log = [line for line in stage.log.read_text(errors="replace").splitlines() if line.strip()]
    if stage.name == "gate":
        lines += [line for line in log if line.startswith("| ")]
    unexplained = not stage.tests or (stage.state == "FAILED" and not failures)
    return lines + log[-12:] if unexplained else lines
