"""Replacing this process by the user's program. Python itself runs it, so all is as usual."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fsdp_impl.startup.options import OPTIONS, as_variables


def hand_over(
    arguments: Sequence[str], options: dict[str, str], flags: Sequence[str] = ()
) -> NoReturn:
    """Become `python *flags *arguments`, with the `sitecustomize` of this folder."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        _refuse(
            "`run` does not work with python's -E, -I or -S. Leave that out, or call "
            "fsdp_impl.install() in the script."
        )
    try:
        variables = as_variables(options)
    except ValueError as error:
        _refuse(str(error))
    path = [os.path.dirname(os.path.abspath(__file__)), os.environ.get("PYTHONPATH")]
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "FSDP_IMPL_RUN_PREFIX": sys.prefix,
        **variables,
    }
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environ)


def hand_over_early() -> None:
    """Do so now if this is the command `run`, which need not wait for torch."""
    argv, options = getattr(sys, "argv", []), {}
    # The first is "-m" while Python looks for the module.
    if argv[1:2] != ["run"] or os.path.basename(argv[0]) not in ("-m", "fsdp-impl"):
        return
    program = argv[2:]
    while program[1:] and program[0].partition("=")[0] in OPTIONS:
        flag, equals, value = program.pop(0).partition("=")
        options[flag] = value if equals else program.pop(0)
    if not _is_program(program):
        return  # the command's own parser deals with it
    match sys.orig_argv[1 : 1 - len(sys.argv)]:
        case [*flags, "-m", "fsdp_impl"] | [*flags, "-mfsdp_impl"]:
            hand_over(program, options, flags)
        case [*flags, script] if script == argv[0] != "-m":
            hand_over(program, options, flags)


def _is_program(words: Sequence[str]) -> bool:
    match words:
        case ["-m", name, *_] | [name, *_]:
            return not name.startswith("-")
    return False


def _refuse(message: str) -> NoReturn:
    print(f"fsdp-impl: error: {message}", file=sys.stderr)
    sys.exit(2)
