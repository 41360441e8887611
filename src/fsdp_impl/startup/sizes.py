"""Sizes as a command line gives them."""

import re


def parse_size(text: str) -> int | None:
    """The bytes of `24GiB`, or None for no size. GB is read as GiB, as makers of GPUs mean it."""
    found = re.fullmatch(r"(\d[\d_]{0,19}(?:\.\d+)?) ?(?:([KMGT])(?:I?B)?|B)?", text.upper())
    if found is None:
        return None
    return int(float(found[1].replace("_", "")) * 1024 ** " KMGT".index(found[2] or " "))
