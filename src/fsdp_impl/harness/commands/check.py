"""Find the first tensor that sharding changes in your model.

Compare outputs, gradients, weights, buffers and optimizer state with one plain process and with
DDP; then sum with mean; then a save and resume. With --script or -m, judge a training script
as it is: its first steps really run, several times.
"""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fsdp_impl.harness.checking.check import check
from fsdp_impl.harness.commands import _script
from fsdp_impl.harness.commands._options import JOB_HELP, add_run_options
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launchers import torchrun_world
from fsdp_impl.harness.reports import terminal
from fsdp_impl.harness.reports.results import CheckFailed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = "JOB [options]", "(--script SCRIPT | -m MODULE) [options] [-- ARGS]"
    parser.usage = "\n       ".join(f"%(prog)s {form}" for form in forms)
    parser.add_argument("words", metavar="JOB", nargs="*", help=JOB_HELP)
    program = parser.add_mutually_exclusive_group()
    program.add_argument("--script", help="a training script, whose own arguments follow --")
    program.add_argument("-m", dest="module", help="the same for a module, as in python -m")
    parser.add_argument(
        "--world", metavar="N,N", help="numbers of ranks (default: 2,3; for a script, every GPU)"
    )
    parser.add_argument("--mesh", metavar="RxS,RxS", help="2-D meshes: replicas x shards")
    add_run_options(parser, steps=3, out="fsdp-impl-check")
    parser.add_argument("--device", metavar="D", help="cpu or cuda (default: a GPU if any)")


@contextmanager
def _terminating_as_on_ctrl_c() -> Iterator[None]:
    """A time limit or a closed terminal would otherwise leave gigabytes of records behind."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        endings = [signal.SIGTERM] if under_nohup else [signal.SIGTERM, signal.SIGHUP]
        before = {each: signal.signal(each, signal.default_int_handler) for each in endings}
    try:
        yield
    finally:
        for ending, handler in before.items():
            signal.signal(ending, handler)


def run(args: argparse.Namespace) -> int:
    args.device = args.device or devices.accelerator() or "cpu"
    if args.script is not None or args.module is not None:
        with _terminating_as_on_ctrl_c():
            return _script.run(args)
    args.job = _script.job_among(args.words)
    if torchrun_world() is not None:
        raise UsageError("check starts its own ranks: run it without torchrun")
    names = ("world", "mesh", "engine", "steps", "precision", "seed", "device", "timeout", "out")
    options = {name: getattr(args, name) for name in names}
    try:
        with _terminating_as_on_ctrl_c(), terminal.status() as tell:
            report = check(args.job, on_progress=tell, on_result=tell.verdict, **options)
    except CheckFailed as failure:
        report = failure.report
    terminal.print_check(report, args.out)
    return 1 if report.failures else 0
