"""Which versions of torch the private names in this folder are known to hold for."""

import warnings
from functools import cache

import torch

NEWEST_TESTED = (2, 16)


@cache
def warn_if_untested() -> None:
    """Warn, once in a process, if torch is newer than any that the tests have run on."""
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED:
        newest = ".".join(map(str, NEWEST_TESTED))
        warnings.warn(
            f"fsdp_impl is tested with torch up to {newest}, and this is {torch.__version__}. It "
            "relies on torch's internals, which may have changed. Run `fsdp-impl check` on your "
            f"model before a long run, or install torch {newest}.",
            stacklevel=3,
        )
