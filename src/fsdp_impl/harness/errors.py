"""The harness's error for input that it cannot use."""

import re
import traceback

_LIBRARY = re.compile(r"/(site-packages|dist-packages|src/fsdp_impl|lib/python3[\d.]*)/|^<")


class UsageError(ValueError):
    """Bad input. The command line prints the message as one line and exits with 2."""


def brief(error: BaseException) -> str:
    """The type and the first line of someone else's error, to quote in a `UsageError`."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def first_cause(stack: str) -> str:
    """The error with which a chain of `raise ... from` began, to append to a message."""
    found = re.search(r"^(.+)\n\nThe above exception was the direct cause", stack, re.MULTILINE)
    return f", caused by {found[1]}" if found else ""


def users_line(error: BaseException | str) -> str:
    """Where the user's own code was in an error or its traceback, to append to a message."""
    stack = error if isinstance(error, str) else "".join(traceback.format_tb(error.__traceback__))
    frames = re.findall(r'^  File "(.+)", line (\d+), in ', stack, re.MULTILINE)
    own = [f" ({file}, line {line})" for file, line in frames if not _LIBRARY.search(file)]
    return own[-1] if own else ""
