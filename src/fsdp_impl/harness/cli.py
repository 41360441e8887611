"""The `fsdp-impl` command. Exit 0: holds. 1: differs or failed. 2: bad usage."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import NoReturn

from fsdp_impl.harness import commands
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.ranks import RankError
from fsdp_impl.harness.reports.wording import printable


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are `UsageError`s."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _version() -> str:
    try:
        return version("fsdp-impl")
    except PackageNotFoundError:
        return "unknown: it runs from a checkout"


def _parser(first_word: str) -> argparse.ArgumentParser:
    """If the first word names a command, no other is imported."""
    parser = _Parser(
        prog="fsdp-impl",
        description="Find out whether sharding changes a model's training.",
        epilog="Exit status: 0 if it holds, 1 if it differs, 2 for bad usage.",
    )
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    names = [each.name for each in pkgutil.iter_modules(commands.__path__) if each.name[0] != "_"]
    for name in [first_word] if first_word in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary, _, description = (module.__doc__ or "").partition(".\n\n")
        command = subparsers.add_parser(
            name, help=summary[:1].lower() + summary[1:], description=description
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        args = _parser(words[0] if words else "").parse_args(words)
        return args.run(args)
    except UsageError as error:
        print("fsdp-impl: error:", *map(printable, str(error).splitlines()), file=sys.stderr)
        return 2
    except RankError as error:
        print(printable(f"fsdp-impl: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"fsdp-impl: interrupted\n\n{interrupt}".rstrip(), file=sys.stderr)
        return 130
