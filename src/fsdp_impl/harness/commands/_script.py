"""The `--script` form of `check`."""

import argparse
import ast
import shlex
from functools import partial
from pathlib import Path

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launchers import Launcher, launch, torchrun_world
from fsdp_impl.harness.ranks import shared_card
from fsdp_impl.harness.reports import terminal
from fsdp_impl.harness.scripts.check import check_script
from fsdp_impl.harness.training import planning

# Names that a file which trains by itself is likely to have.
_OF_SCRIPTS = {"fully_shard", "auto_shard", "backward", "train", "fit", "__name__", "parse_args"}


def job_among(words: list[str]) -> str:
    """The one JOB. Loading a job runs its file, so a training script is turned away unread."""
    if not words:
        raise UsageError("check needs a JOB, or --script SCRIPT (see `fsdp-impl check --help`)")
    job, *others = words
    if job.endswith(".py") and _is_a_script(Path(job).expanduser()):
        typed = shlex.join(["fsdp-impl", "check", "--script", job, *["--"] * bool(others), *others])
        raise UsageError(f"{job} is a training script, not a Job. Type: {typed}")
    if others:
        raise UsageError(f"check takes one JOB, not also {others[0]}; a script needs --script")
    return job


def _is_a_script(path: Path) -> bool:
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False  # loading it says what is wrong
    nodes = list(ast.walk(tree))
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    imported = {node.name for node in nodes if isinstance(node, ast.alias)}
    calls = any(isinstance(n, ast.Expr) and isinstance(n.value, ast.Call) for n in tree.body)
    acts = calls or bool(names & _OF_SCRIPTS)
    return acts and not any("job" in name.lower() for name in imported) and "Job" not in names


def run(args: argparse.Namespace) -> int:
    if args.mesh is not None or args.precision != "fp32":
        option = "precision" if args.mesh is None else "mesh"
        raise UsageError(f"--{option} is for a JOB: a script chooses its own {option}")
    started = torchrun_world()
    if started is not None:
        if args.world not in (None, str(started)):
            raise UsageError(f"torchrun has started {started} ranks: leave out --world")
        return launch(partial(_check, args, [started]), args.device, args.timeout)
    devices.check_device(args.device)
    meshes = planning.parse_meshes(args.world or _usual_worlds(args.device))
    for mesh in meshes:
        if len(mesh) > 1:
            raise UsageError("--world takes numbers of ranks: a script chooses its own mesh")
        planning.require_startable(mesh)
    worlds = [world for (world,) in meshes]
    return launch(partial(_check, args, worlds), args.device, args.timeout)


def _usual_worlds(device: str) -> str:
    """A real model may need every card. One card takes two ranks, if its own backend lets it."""
    if device == "cpu":
        return "2,3"
    if (cards := devices.count(device)) > 1:
        return str(cards)
    return "1" if shared_card(device).backend == "gloo" else "2"


def _check(args: argparse.Namespace, worlds: list[int], launcher: Launcher) -> int:
    options = {name: getattr(args, name) for name in ("engine", "steps", "seed", "out")}
    program = [args.script] if args.module is None else ["-m", args.module]
    with terminal.status() as tell:
        report = check_script(
            [*program, *args.words],
            worlds,
            launcher,
            any_world=args.world is None,
            tell=tell,
            warn=tell.warn,
            **options,
        )
    terminal.print_check(report, args.out, report.switch)
    return 1 if report.failures else 0
