"""The harness's error for input that it cannot use."""

import re
import traceback


class UsageError(ValueError):
    """Bad input. The command line prints the message as one line and exits with 2."""


def brief(error: BaseException) -> str:
    """The type and the first line of someone else's error, to quote in a `UsageError`."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def users_line(error: BaseException) -> str:
    """Where the user's own code was when `error` was raised, to append to a message."""
    library = re.compile(r"/(site-packages|dist-packages|fsdp_impl/harness|lib/python3[\d.]*)/|^<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not library.search(frame.filename):
            return f" ({frame.filename}, line {frame.lineno})"
    return ""
