"""Every model is expected to be right, except these."""

from typing import NamedTuple

from sweep.architectures import architectures
from sweep.judging import UNBUILT
from sweep.methods import methods

CASES = architectures() | methods()


class Exceptional(NamedTuple):
    names: tuple[str, ...]
    kind: str
    says: str  # a part of the verdict's detail
    reason: str


EXCEPTIONS = [
    Exceptional(
        (
            "Gemma3nForConditionalGeneration",
            "TimmBackbone",
            "TimmWrapperForImageClassification",
            "TimmWrapperModel",
        ),
        UNBUILT,
        "requires the timm library",
        "Needs timm, which the sweep does not install.",
    ),
    Exceptional(
        ("DinatBackbone", "DinatForImageClassification", "DinatModel"),
        UNBUILT,
        "requires the natten library",
        "Needs natten, which the sweep does not install.",
    ),
    Exceptional(
        ("ADAMSS",),
        UNBUILT,
        "scikit-learn is required",
        "Needs scikit-learn, which the sweep does not install.",
    ),
    Exceptional(
        ("LoftQ",),
        UNBUILT,
        "'scipy' is not installed",
        "Needs scipy and bitsandbytes, which the sweep does not install.",
    ),
]
BY_NAME = {name: exception for exception in EXCEPTIONS for name in exception.names}
