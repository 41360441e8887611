"""Compare whole loss curves with one process, DDP and FSDP2.

Train a job under an engine, its baselines and one plain process, and compare their first gradients
and whole loss curves. It also runs under torchrun.
"""

import argparse
import math
from functools import partial

from fsdp_impl.harness.commands._options import JOB_HELP, add_run_options
from fsdp_impl.harness.engines import find_engine
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.demo import demo_job, read_text
from fsdp_impl.harness.jobs.loading import load_job
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launchers import Launcher, launch, torchrun_world
from fsdp_impl.harness.parity.running import parity
from fsdp_impl.harness.reports import files, terminal
from fsdp_impl.harness.training import planning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "job", metavar="JOB", nargs="?", help=f"{JOB_HELP} (default: a small transformer)"
    )
    job.add_argument("--text", metavar="FILE", help="what the small transformer learns")
    mesh = parser.add_mutually_exclusive_group()
    mesh.add_argument("--world", metavar="N", help="ranks (default: one per GPU, or 3 on CPU)")
    mesh.add_argument("--mesh", dest="world", metavar="RxS", help="a 2-D mesh: replicas x shards")
    add_run_options(parser, steps=100, out="fsdp-impl-parity")
    add(
        "--against",
        metavar="E,E",
        help="baselines beside one process, or none (default: ddp,fsdp2)",
    )
    add("--reduction", choices=("mean", "sum"), help="(default: the engine's own)")
    add(
        "--accumulate",
        type=int,
        metavar="N",
        help="microbatches per rank and step (default: 1, or 2 with --reproducible)",
    )
    add("--reproducible", action="store_true", help="demand one process's result, bit for bit")
    add("--device", metavar="D", help="cpu or cuda (default: a GPU if any)")


def _mesh(asked: str | None, device: str) -> tuple[int, ...]:
    started = torchrun_world()
    if asked is None:
        # Two ranks would hide the order of a sum, and most uneven shards.
        return (started or (3 if device == "cpu" else devices.count(device)),)
    mesh, *more = planning.parse_meshes(asked)
    if more:
        raise UsageError(f"parity runs on one mesh, not on {asked}")
    if started is None:
        planning.require_startable(mesh)
    elif math.prod(mesh) != started:
        raise UsageError(f"the mesh {asked} does not fit the {started} ranks that torchrun started")
    return mesh


def _baselines(asked: str | None, reproducible: bool) -> list[str]:
    if asked is None:
        return [] if reproducible else ["ddp", "fsdp2"]
    names = [] if asked == "none" else [name.strip() for name in asked.split(",")]
    if names and reproducible:
        raise UsageError("--reproducible compares with one process alone: leave out --against")
    return [find_engine(name)[0] for name in names]


def run(args: argparse.Namespace) -> int:
    planning.require_positive(steps=args.steps, accumulate=args.accumulate, timeout=args.timeout)
    device = args.device or devices.accelerator() or "cpu"
    devices.check_device(device)
    return launch(partial(_compare, args), device, args.timeout)


def _compare(args: argparse.Namespace, launcher: Launcher) -> int:
    device = launcher.device
    mesh = _mesh(args.world, device)
    if args.job is not None:
        job = load_job(args.job)
    else:
        job = demo_job(None if args.text is None else read_text(args.text))
    against = _baselines(args.against, args.reproducible)
    options = {
        key: getattr(args, key) for key in ("precision", "reduction", "reproducible", "seed")
    }
    config = planning.make_config(*find_engine(args.engine), mesh, device=device, **options)
    folder = files.make_folder(args.out)

    with terminal.progress(args.steps) as on_progress:
        found = parity(
            job,
            args.engine,
            against,
            config,
            steps=args.steps,
            accumulate=args.accumulate or (2 if args.reproducible else 1),
            launcher=launcher,
            on_progress=on_progress,
        )
    files.write_parity(found, folder)
    terminal.print_parity(found, args.out)
    return 1 if found.failures else 0
