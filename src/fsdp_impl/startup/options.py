"""The options of `run`, and the variables in which they reach other processes."""

import json
import os

from fsdp_impl.startup.sizes import parse_size

INSTALL = "FSDP_IMPL_INSTALL"  # the arguments of `install`, as JSON
REPORT_TO = "FSDP_IMPL_REPORT_TO"

# By flag: what it takes, and what it does.
OPTIONS = {
    "--keep-gathered": (
        "auto|SIZE",
        "keep_gathered for every model that the script gives none, such as 8GiB",
    ),
    "--report-every": ("N", "print a line of figures every N optimizer steps"),
    "--report-to": ("DIR", "write each step's figures there as JSON lines, and a plot at the end"),
}


def as_variables(given: dict[str, str]) -> dict[str, str]:
    """From values by flag. Raises ValueError, with a message for the user."""
    arguments: dict[str, int | str] = {}
    if (keep := given.get("--keep-gathered")) is not None:
        if (size := keep if keep == "auto" else parse_size(keep)) is None:
            raise ValueError(f"--keep-gathered takes auto or a size such as 8GiB, not {keep!r}.")
        arguments["keep_gathered"] = size
    if (every := given.get("--report-every")) is not None:
        if not (every.isdecimal() and int(every)):
            raise ValueError(f"--report-every takes a number of steps, not {every!r}.")
        arguments["report_every"] = int(every)
    variables = {INSTALL: json.dumps(arguments)}
    if (folder := given.get("--report-to")) is not None:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--report-to takes a folder, not {folder!r}: {error}") from None
        variables[REPORT_TO] = os.path.abspath(folder)  # the script may change directory
    return variables
