"""Sentences that several reports share."""

from fsdp_impl.harness.reports.results import Parity, Report


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey and XML cannot hold."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_verdict(report: Report) -> str:
    if report.failures:
        meshes = ", ".join(dict.fromkeys(result.mesh for result in report.failures))
        return f"{report.engine} {report.verdict} on mesh {meshes}."
    tensors = sum(result.tensors for result in report.results)
    return f"{report.engine} holds: all {tensors:,} tensors compared are within their bounds."


def parity_title(found: Parity) -> str:
    config = found.config
    ranks = f"{config.mesh_name} rank{'s' * (config.world > 1)}"
    mode = "reproducible" if config.reproducible else f"{config.reduction} reduction"
    run = f"{len(found.bound)} steps on {ranks} ({config.device})"
    return f"{found.engine}: {run}, {config.precision}, {mode}"
