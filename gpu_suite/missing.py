"""Telling a failure for want of a package from any other, by what it printed.

The text is all that a test's ranks, its subprocesses and a whole stage have in common.
"""

import re
from importlib.util import find_spec

# By module, what the project declares beyond torch and numpy, and two that transformers brings.
PACKAGES = {
    "accelerate": "accelerate",
    "bs4": "beautifulsoup4",
    "cloudpickle": "cloudpickle",
    "expecttest": "expecttest",
    "google_crc32c": "google-crc32c",
    "huggingface_hub": "huggingface-hub",
    "hypothesis": "hypothesis",
    "jinja2": "jinja2",
    "matplotlib": "matplotlib",
    "ninja": "ninja",
    "peft": "peft",
    "pytest": "pytest",
    "pytest_benchmark": "pytest-benchmark",
    "pytest_timeout": "pytest-timeout",
    "rich": "rich",
    "safetensors": "safetensors",
    "tensorboard": "tensorboard",
    "tokenizers": "tokenizers",
    "transformers": "transformers",
    "xdist": "pytest-xdist",
}
# Python's words, those of a library that catches the error, and a case's verdict.
_ASKS_FOR = re.compile(r"(?:No module named|pip install|skipped: needs) '?(\w+)")


def reason_to_skip(text):
    """Why to skip, if `text` asks for one of the packages and that is not installed. Else None."""
    for module in _ASKS_FOR.findall(text):
        if module in PACKAGES and find_spec(module) is None:
            return f"needs {PACKAGES[module]}, which is not installed"
    return None
