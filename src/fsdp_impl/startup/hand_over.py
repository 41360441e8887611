"""Replacing this process by the user's program. Python itself runs it, so all is as usual."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fsdp_impl.startup.sizes import parse_size


def hand_over(
    arguments: Sequence[str], keep_gathered: str | None = None, flags: Sequence[str] = ()
) -> NoReturn:
    """Become `python *flags *arguments`, with the `sitecustomize` of this folder."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        _refuse(
            "`run` does not work with python's -E, -I or -S. Leave that out, or call "
            "fsdp_impl.install() in the script."
        )
    if keep_gathered is not None and keep_gathered != "auto":
        if (size := parse_size(keep_gathered)) is None:
            _refuse(f"--keep-gathered takes auto or a size such as 8GiB, not {keep_gathered!r}.")
        keep_gathered = str(size)
    path = [os.path.dirname(os.path.abspath(__file__)), os.environ.get("PYTHONPATH")]
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "FSDP_IMPL_RUN_PREFIX": sys.prefix,
        "FSDP_IMPL_RUN_KEEP_GATHERED": keep_gathered or "",
    }
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environ)


def hand_over_early() -> None:
    """Do so now if this is `python -m fsdp_impl run ...`, which need not wait for torch."""
    keep_gathered = None
    match getattr(sys, "argv", []):  # its first is "-m" while Python looks for the module
        case ["-m", "run", "--keep-gathered", keep_gathered, *program]:
            pass
        case ["-m", "run", option, *program] if option.startswith("--keep-gathered="):
            keep_gathered = option.partition("=")[2]
        case ["-m", "run", *program]:
            pass
        case _:
            return
    if not _is_program(program):
        return  # the command's own parser deals with it
    match sys.orig_argv[1 : 1 - len(sys.argv)]:
        case [*flags, "-m", "fsdp_impl"] | [*flags, "-mfsdp_impl"]:
            hand_over(program, keep_gathered, flags)


def _is_program(words: Sequence[str]) -> bool:
    match words:
        case ["-m", name, *_] | [name, *_]:
            return not name.startswith("-")
    return False


def _refuse(message: str) -> NoReturn:
    print(f"fsdp-impl: error: {message}", file=sys.stderr)
    sys.exit(2)
