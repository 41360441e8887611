"""The harness's error for input that it cannot use."""


class UsageError(ValueError):
    """Bad input. The command line prints the message as one line and exits with 2."""


def brief(error: BaseException) -> str:
    """The type and the first line of someone else's error, to quote in a `UsageError`."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
