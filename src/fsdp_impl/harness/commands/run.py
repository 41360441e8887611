"""Run an unchanged script or module, with torch's fully_shard made fsdp_impl's.

Run a script as python does, after fsdp_impl.install(). The Python processes that it starts are
switched too. Under a launcher: torchrun ... -m fsdp_impl run train.py ARGS
"""

import argparse

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.startup.hand_over import hand_over
from fsdp_impl.startup.options import OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    for flag, (takes, does) in OPTIONS.items():
        parser.add_argument(flag, dest=flag, metavar=takes, help=does)
    parser.add_argument("-m", dest="module", action="store_true", help="a module, as in python -m")
    parser.add_argument(
        "program", metavar="SCRIPT", nargs=argparse.REMAINDER, help="followed by its own arguments"
    )


def run(args: argparse.Namespace) -> int:
    if not args.program:
        raise UsageError("run needs a SCRIPT, or -m MODULE (see `fsdp-impl run --help`)")
    options = {flag: vars(args)[flag] for flag in OPTIONS if vars(args)[flag] is not None}
    hand_over(["-m", *args.program] if args.module else args.program, options)
