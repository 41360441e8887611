"""The tables of docs/huggingface.md. `python -m sweep.page` writes them."""

import re
from collections import Counter
from pathlib import Path

import peft
import transformers

from sweep.expected import BY_NAME, CASES, EXCEPTIONS

PAGE = Path(__file__).parents[1] / "docs" / "huggingface.md"
_FAMILIES = {
    "causal": "Causal language models",
    "masked": "Masked language models",
    "encoder": "Text encoders",
    "classifier": "Image classifiers",
    "backbone": "Vision backbones",
    "vision": "Base vision models",
    "peft": "peft's methods, and variants of LoRA",
}


def _table(heads, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def _tables():
    tried = Counter(case.family for case in CASES.values())
    right = Counter(case.family for name, case in CASES.items() if name not in BY_NAME)
    totals = [(title, tried[family], right[family]) for family, title in _FAMILIES.items()]
    exceptions = [(", ".join(each.names), each.kind, each.reason) for each in EXCEPTIONS]
    versions = (f"{m.__name__} {m.__version__}" for m in (transformers, peft))
    return [
        f"With {' and '.join(versions)}, on the CPU:",
        _table(("Kind", "Tried", "Right"), [*totals, ("All", tried.total(), right.total())]),
        _table(("Name", "Verdict", "Reason"), exceptions),
    ]


def current():
    """The page, with its tables made anew."""
    made = "\n\n".join(["<!-- made by sweep.page -->", *_tables(), "<!-- end -->"])
    text = PAGE.read_text(encoding="utf-8")
    return re.sub(r"<!-- made by .*<!-- end -->", lambda _: made, text, flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8")
