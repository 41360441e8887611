"""Replacing this process by the user's program. Python itself runs it, so all is as usual."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn


def hand_over(arguments: Sequence[str], flags: Sequence[str] = ()) -> NoReturn:
    """Become `python *flags *arguments`, with the `sitecustomize` of this folder."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        print(
            "fsdp-impl: error: `run` does not work with python's -E, -I or -S. Leave that out, or "
            "call fsdp_impl.install() in the script.",
            file=sys.stderr,
        )
        sys.exit(2)
    path = [os.path.dirname(os.path.abspath(__file__)), os.environ.get("PYTHONPATH")]
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "FSDP_IMPL_RUN_PREFIX": sys.prefix,
    }
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environ)


def hand_over_early() -> None:
    """Do so now if this is `python -m fsdp_impl run ...`, which need not wait for torch."""
    match getattr(sys, "argv", []):  # its first is "-m" while Python looks for the module
        case ["-m", "run", "-m", _, *_]:
            pass
        case ["-m", "run", script, *_] if not script.startswith("-"):
            pass
        case _:
            return
    match sys.orig_argv[1 : 1 - len(sys.argv)]:
        case [*flags, "-m", "fsdp_impl"] | [*flags, "-mfsdp_impl"]:
            hand_over(sys.argv[2:], flags)
